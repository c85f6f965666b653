"""Moves mlx-vlm's encoders and vision towers to float32 arithmetic, on the kernels if there are any."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from mlx import nn

from lungfish.engine import patches
from lungfish.engine.architecture.layers import Linear
from lungfish.engine.backends.cpu import rowwise, tuning
from lungfish.engine.backends.cpu.encoder_attention import attend
from lungfish.engine.backends.cpu.matrices import format_of
from lungfish.engine.backends.cpu.native import Kernels


class EncoderLinear(tuning.NativeLinear):
    @property
    def product(self) -> Callable[..., object]:
        return self.kernels.library.lf_encoder_matmul


def tune(model: nn.Module, kernels: Kernels | None) -> None:
    if not kernels:
        tuning.widen(model, native=False)
        return
    for path, layer in model.named_modules():
        if path.endswith("input_proj"):  # Gemma 4 rounds its pixels to the type of this layer's weights.
            tuning.widen(layer, native=False)
    tuning.tune(model, kernels)
    for layer in model.modules():
        if patches.class_of(layer) in (nn.Linear, nn.QuantizedLinear) and format_of(Linear.of(layer)) is not None:
            patches.mix_in(layer, EncoderLinear)
            layer.kernels = kernels


@contextmanager
def encoding(kernels: Kernels | None) -> Iterator[None]:
    wrappers = {"scaled_dot_product_attention": partial(attend, kernels)}
    # These evaluate their inputs, which a function that is being compiled may not do.
    with patches.uncompiled(), patches.around_functions(**wrappers, **(rowwise.wrappers(kernels) if kernels else {})):
        yield
