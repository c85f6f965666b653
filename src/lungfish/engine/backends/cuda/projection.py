"""Linear layers that share an input, joined with the norm before them and the gate or residual after them."""

from collections.abc import Sequence

import mlx.core as mx
from mlx import nn

from lungfish.engine.backends.cuda.compiler import Compiler, Launch, UnsupportedError
from lungfish.engine.backends.cuda.launches import ceil_div

PLAIN = (nn.Linear, nn.Embedding)
QUANTISED = (nn.QuantizedLinear, nn.QuantizedEmbedding)
TILE_COUNTS = (1, 2, 4)  # Of 8 tokens each. Every count is a kernel of its own.
SWIGLU_THREADS = 128


class Projection:
    def __init__(
        self,
        compiler: Compiler,
        layers: Sequence[nn.Module],
        *,
        norm: nn.RMSNorm | None = None,
        gated: bool = False,
        residual: bool = False,
    ) -> None:
        self._bits, self._group = _common_format(layers)
        self._norm, self._gated = norm, gated
        self._arrays = {name: _join(layers, name) for name in layers[0]}
        weight = self._arrays["weight"]
        depth = weight.shape[1] * weight.itemsize * 8 // self._bits
        self.columns = weight.shape[0] // 2 if gated else weight.shape[0]
        if depth % 8 or (gated and self.columns % 8):
            raise UnsupportedError("a layer's width is not a multiple of 8")
        if norm is not None and norm.weight.dtype != mx.bfloat16:
            raise UnsupportedError("a norm's weights are not bfloat16")

        # The kernel does not read a parameter that its macros turn off, so any array can stand in for one.
        unused = mx.zeros(8)
        self._inputs = [self._arrays.get(name, unused) for name in ("weight", "scales", "biases", "bias")]
        self._inputs.append(unused if norm is None else norm.weight)
        self._blocks = ceil_div(self.columns, 8 if gated else 16)
        self._warps = 16 if self._blocks < 256 else 8  # Few blocks need more warps each to keep the memory busy.
        macros = {"BITS": self._bits, "GROUP": self._group, "DEPTH": depth, "WARPS": self._warps}
        switches = {"NORM": norm is not None, "BIAS": "bias" in self._arrays, "GATED": gated, "RESIDUAL": residual}
        macros |= {name: int(on) for name, on in switches.items()} | {"EPSILON": 0 if norm is None else norm.eps}
        self._kernels = [(8 * tiles, compiler.kernel("project", macros | {"TILES": tiles})) for tiles in TILE_COUNTS]
        self._swiglu = compiler.kernel("swiglu", {})

    def launch(self, x: mx.array, tokens: int, residual: mx.array | None = None) -> Launch:
        """One kernel for the first `tokens` rows of `x`. It needs no memory but the result's."""
        per_block, kernel = self._kernels[(tokens > 8) + (tokens > 16)]
        inputs = [x, x if residual is None else residual, *self._inputs]
        return Launch(
            kernel, inputs, (tokens, self.columns), (ceil_div(tokens, per_block), self._blocks, 1), 32 * self._warps
        )

    def __call__(self, x: mx.array, residual: mx.array | None = None) -> mx.array:
        """For a long chunk, where cuBLAS is faster."""
        weight = self._arrays["weight"]
        if self._bits < 16:
            # MLX's quantised product is slower on long chunks, and takes minutes to compile.
            weight = mx.dequantize(weight, self._arrays["scales"], self._arrays["biases"], self._group, self._bits)
        y = (x if self._norm is None else self._norm(x)) @ weight.T
        if "bias" in self._arrays:
            y = y + self._arrays["bias"]
        if self._gated:
            blocks = (y.shape[0], ceil_div(self.columns, 8 * SWIGLU_THREADS), 1)
            y = Launch(self._swiglu, [y], [self.columns], blocks, SWIGLU_THREADS).run((y.shape[0], self.columns))
        return y if residual is None else y + residual


def _common_format(layers: Sequence[nn.Module]) -> tuple[int, int]:
    formats = {(_format(layer), "bias" in layer) for layer in layers}
    if len(formats) > 1:
        raise UnsupportedError("layers that share an input are stored in different ways")
    return formats.pop()[0]


def _format(layer: nn.Module) -> tuple[int, int]:
    """Bits in a weight, and weights in a group."""
    if type(layer) not in PLAIN + QUANTISED:
        raise UnsupportedError(f"{type(layer).__name__} is not a plain linear layer")
    if any(array.dtype not in (mx.bfloat16, mx.uint32) for array in layer.values()):
        raise UnsupportedError("the weights are neither bfloat16 nor quantised from it")
    if type(layer) in PLAIN:
        return 16, 1
    if layer.mode != "affine" or layer.bits not in (4, 8):
        raise UnsupportedError(f"{layer.bits}-bit {layer.mode} quantisation has no kernel")
    return layer.bits, layer.group_size


def _join(layers: Sequence[nn.Module], name: str) -> mx.array:
    """Stacks one parameter of the layers. They are left with views of the result, so no second copy stays."""
    joined = mx.contiguous(mx.concatenate([layer[name] for layer in layers]))
    start = 0
    for layer in layers:
        stop = start + layer[name].shape[0]
        layer[name], start = joined[start:stop], stop
    mx.eval(joined, [layer[name] for layer in layers])
    return joined
