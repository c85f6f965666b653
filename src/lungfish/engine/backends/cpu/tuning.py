"""Moves any model to float32 arithmetic. The large matrices keep their form, and only the rest is widened."""

from collections.abc import Iterator

import mlx.core as mx
from mlx import nn
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from lungfish.engine import patches
from lungfish.engine.architecture.layers import Linear
from lungfish.engine.backends.cpu.layers import NativeEmbedding, NativeExperts, NativeHead, NativeLayer, NativeLinear
from lungfish.engine.backends.cpu.matrices import format_of
from lungfish.engine.backends.cpu.native import Format, Kernels

# By exact class, since a subclass may compute something else.
_MIXINS: dict[type, type[NativeLayer]] = {
    nn.Linear: NativeLinear,
    nn.QuantizedLinear: NativeLinear,
    nn.Embedding: NativeEmbedding,
    nn.QuantizedEmbedding: NativeEmbedding,
    SwitchLinear: NativeExperts,
    QuantizedSwitchLinear: NativeExperts,
}


def growth(model: nn.Module, native: bool = True) -> int:
    """The bytes that widening adds to the weights. With `native`, what the kernels can read stays as it is."""
    return sum(layer[name].nbytes for layer in model.modules() for name in _to_widen(layer, native))


def widen(model: nn.Module, native: bool) -> None:
    for layer in model.modules():
        for name in list(_to_widen(layer, native)):
            layer[name] = layer[name].astype(mx.float32)
            mx.eval(layer[name])  # One at a time, which frees the narrow one before the next.


def tune(model: nn.Module, kernels: Kernels) -> None:
    widen(model, native=True)
    for path, layer in model.named_modules():
        if type(layer) in _MIXINS:
            layer.update({name: mx.contiguous(array) for name, array in layer.items() if isinstance(array, mx.array)})
            mx.eval(layer.parameters())
        if mixin := _mixin_for(layer):
            is_head = mixin is NativeLinear and "lm_head" in path.split(".")
            patches.mix_in(layer, NativeHead if is_head else mixin)
            layer.kernels = kernels
    mx.clear_cache()


def has_narrow_experts(model: nn.Module) -> bool:
    """MLX cannot run these on a CPU."""
    return any(type(layer) is SwitchLinear and layer.weight.dtype != mx.float32 for layer in model.modules())


def _mixin_for(layer: nn.Module) -> type[NativeLayer] | None:
    # Float32 layers reach the kernels through BLAS, and stay in MLX's graph.
    if type(layer) not in _MIXINS or format_of(Linear.of(layer)) in (None, Format.FLOAT32):
        return None
    return _MIXINS[type(layer)]


def _to_widen(layer: nn.Module, native: bool) -> Iterator[str]:
    kept = "weight" if native and (isinstance(layer, NativeLayer) or _mixin_for(layer)) else None
    for name, value in layer.items():
        if name != kept and isinstance(value, mx.array) and value.dtype in (mx.bfloat16, mx.float16):
            yield name
