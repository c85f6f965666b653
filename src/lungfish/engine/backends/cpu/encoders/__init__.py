"""Moves mlx-vlm's encoders and vision towers to float32 arithmetic, on the kernels if there are any.

Any model gets native products, attention, norms and activations, one call at a time. A block that `blocks` can read
runs whole.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import mlx.core as mx
from mlx import nn

from lungfish.engine import patches
from lungfish.engine.architecture.weights import Linear
from lungfish.engine.backends.cpu import tuning
from lungfish.engine.backends.cpu.encoders import attention, blocks, rowwise
from lungfish.engine.backends.cpu.matrices import format_of
from lungfish.engine.backends.cpu.native import Kernels, Matrix

_SPELLED_OUT_NORMS = ("VisionRMSNorm", "VisionRMSNormNoScale")  # Gemma 4's, which square with MLX's slow power.


class Encoders:
    def __init__(self, kernels: Kernels | None) -> None:
        self._kernels = kernels
        self._scratch = blocks.Scratch()
        self._wrappers = rowwise.wrappers(kernels) if kernels else {}
        self._wrappers["scaled_dot_product_attention"] = partial(attention.attend, kernels)

    def tune(self, model: nn.Module) -> None:
        if not self._kernels:
            tuning.widen(model, native=False)
            return
        for path, layer in model.named_modules():
            if path.endswith("input_proj"):  # Gemma 4 rounds its pixels to the type of this layer's weights.
                tuning.widen(layer, native=False)
        tuning.tune(model, self._kernels)
        for layer in model.modules():
            kind = patches.class_of(layer)
            if kind in (nn.Linear, nn.QuantizedLinear) and format_of(Linear.of(layer)) is not None:
                patches.mix_in(layer, EncoderLinear)
                layer.kernels = self._kernels
            elif kind.__name__ in _SPELLED_OUT_NORMS:
                patches.mix_in(layer, _FusedNorm)
            else:
                blocks.install(layer, self._kernels, self._scratch)

    @contextmanager
    def encoding(self) -> Iterator[None]:
        # The wrappers evaluate their inputs, which a function that is being compiled may not do.
        with patches.uncompiled(), patches.around_functions(**self._wrappers):
            try:
                yield
            finally:
                self._scratch.release()


class EncoderLinear(tuning.NativeLinear):
    def run_kernel(self, matrix: Matrix, inputs: int, count: int, output: int) -> None:
        self.kernels.library.lf_encoder_matmul(matrix, inputs, count, None, output)


class _FusedNorm:
    def __call__(self: nn.Module, x: mx.array) -> mx.array:
        return mx.fast.rms_norm(x, self.get("weight"), self.eps)
