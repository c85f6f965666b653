"""A whole transformer block on the kernels, with its activations in scratch memory.

Between two single ops MLX takes over to fill a new array with zeros, on one core, while the others wait.
"""

from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

from lungfish.engine import patches
from lungfish.engine.architecture.weights import Linear
from lungfish.engine.arrays import to_host
from lungfish.engine.backends.cpu.encoders import attention, rowwise
from lungfish.engine.backends.cpu.matrices import Floats, address, matrix_of
from lungfish.engine.backends.cpu.native import Kernels, Matrix
from lungfish.engine.errors import UnsupportedError

_CACHE_LINE = 64


class Scratch:
    """Shared by all blocks, since new memory costs a fault for each page."""

    def __init__(self) -> None:
        self.release()

    def release(self) -> None:
        self._bytes = np.empty(0, np.uint8)

    def floats(self, count: int) -> Floats:
        """They last until the next call."""
        if len(self._bytes) < (size := 4 * count + _CACHE_LINE):
            self.release()
            self._bytes = np.empty(size, np.uint8)
        return self._bytes[-address(self._bytes) % _CACHE_LINE :][: 4 * count].view(np.float32)


class _MaskedCall:
    """Mixed in before a block's class."""

    block: "Block"

    def __call__(self, x: mx.array, mask: mx.array | None = None) -> mx.array:
        if attention.is_additive(mask):
            return self.block.run(x, mask=mask)
        output: mx.array = super().__call__(x, mask)  # type: ignore[misc]
        return output


class _PackedCall:
    """Qwen's blocks take the patches of several pictures end to end, with their bounds."""

    block: "Block"

    def __call__(self, x: mx.array, cu_seqlens: mx.array, rotary_pos_emb: mx.array) -> mx.array:
        if len(cu_seqlens) == 2:
            return self.block.run(x[None], angles=rotary_pos_emb)[0]
        output: mx.array = super().__call__(x, cu_seqlens, rotary_pos_emb)  # type: ignore[misc]
        return output


@dataclass(frozen=True)
class Layout:
    """Where a class of block has its parts, as paths of attributes."""

    projections: tuple[str, ...]  # To queries, keys and values, or one to all three.
    heads: str
    mixer: str  # After attention.
    up: str
    activation: str
    down: str
    norms: tuple[str, str]
    pre_norm: bool  # Whether a norm comes before each half, or after its sum with the residual.
    call: type = _MaskedCall


_BERT = Layout(
    projections=("attention.self.query", "attention.self.key", "attention.self.value"),
    heads="attention.self.num_attention_heads",
    mixer="attention.output.dense",
    up="intermediate.dense",
    activation="intermediate.intermediate_act_fn",
    down="output.dense",
    norms=("attention.output.LayerNorm", "output.LayerNorm"),
    pre_norm=False,
)
_LAYOUTS = {
    "mlx_vlm.models.bert.bert.BertLayer": _BERT,
    "mlx_vlm.models.xlm_roberta.xlm_roberta.XLMRobertaLayer": _BERT,
    "mlx_vlm.models.idefics3.vision.EncoderLayer": Layout(
        projections=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        heads="self_attn.num_heads",
        mixer="self_attn.out_proj",
        up="mlp.fc1",
        activation="mlp.activation_fn",
        down="mlp.fc2",
        norms=("layer_norm1", "layer_norm2"),
        pre_norm=True,
    ),
    "mlx_vlm.models.qwen3_vl.vision.Qwen3VLMoEVisionBlock": Layout(
        projections=("attn.qkv",),
        heads="attn.num_heads",
        mixer="attn.proj",
        up="mlp.linear_fc1",
        activation="mlp.act_fn",
        down="mlp.linear_fc2",
        norms=("norm1", "norm2"),
        pre_norm=True,
        call=_PackedCall,
    ),
}


def install(layer: nn.Module, kernels: Kernels, scratch: Scratch) -> None:
    """Does nothing unless the layer is a known block, and there are kernels for all its parts."""
    kind = type(layer)
    if layout := _LAYOUTS.get(f"{kind.__module__}.{kind.__name__}"):
        with suppress(UnsupportedError):
            layer.block = Block(layer, layout, kernels, scratch)
            patches.mix_in(layer, layout.call)


class Block:
    def __init__(self, layer: nn.Module, layout: Layout, kernels: Kernels, scratch: Scratch) -> None:
        def part(path: str) -> Any:
            return attrgetter(path)(layer)

        # The matrices point into these.
        self._linears = [Linear.of(part(it)) for it in (*layout.projections, layout.mixer, layout.up, layout.down)]
        *self._projections, self._mixer, self._up, self._down = map(matrix_of, self._linears)
        self._norms = [part(path) for path in layout.norms]
        self._activation = rowwise.kernel_for(part(layout.activation), kernels)
        self._heads, self._width, self._pre_norm = part(layout.heads), self._mixer.rows, layout.pre_norm
        self._kernels, self._scratch = kernels, scratch
        if not attention.takes_heads_of(self._width // self._heads):
            raise UnsupportedError("there is no kernel for heads of this size")

    def run(self, x: mx.array, mask: mx.array | None = None, angles: mx.array | None = None) -> mx.array:
        """x is (sequences, tokens, width). `angles` are RoPE's, for each token and each pair in a head."""
        sequences, length, width = x.shape
        if width != self._width:
            raise ValueError(f"This block takes {self._width} features, not {width}.")
        x, output = mx.contiguous(x.astype(mx.float32)), mx.empty(x.shape, mx.float32)
        mx.eval(x, output)
        given, result = (to_host(it).reshape(-1, width) for it in (x, output))
        room = self._scratch.floats(len(given) * (width + max(3 * width, self._up.rows)))
        narrow, wide = room[: given.size].reshape(given.shape), room[given.size :]

        def attended(inputs: Floats) -> Floats:
            q, k, v = (it.reshape(sequences, length, self._heads, -1) for it in self._project(inputs, wide))
            if angles is not None:
                rowwise.rotate(self._kernels, [q[0], k[0]], to_host(angles))
            q, k, v = (it.swapaxes(1, 2) for it in (q, k, v))
            attention.run(self._kernels, q, k, v, q.shape[-1] ** -0.5, mask, narrow)
            return narrow

        def activated(inputs: Floats) -> Floats:
            inner = self._multiply(self._up, inputs, wide)
            rowwise.run(self._activation, inner, inner)
            return inner

        halves = zip(self._norms, (attended, activated), (self._mixer, self._down), (given, result), strict=True)
        for norm, compute, matrix, residual in halves:
            inner = compute(self._normalise(norm, residual, narrow) if self._pre_norm else residual)
            self._multiply(matrix, inner, result, residual)
            if not self._pre_norm:
                self._normalise(norm, result, result)
        return output

    def _project(self, inputs: Floats, room: Floats) -> list[Floats]:
        """Queries, keys and values."""
        parts = [self._multiply(matrix, inputs, room[i * inputs.size :]) for i, matrix in enumerate(self._projections)]
        return parts if len(parts) == 3 else np.hsplit(parts[0], 3)

    def _multiply(self, matrix: Matrix, inputs: Floats, room: Floats, residual: Floats | None = None) -> Floats:
        """The product goes at the start of `room`."""
        added = None if residual is None else address(residual)
        self._kernels.library.lf_encoder_matmul(matrix, address(inputs), len(inputs), added, address(room))
        return room.reshape(-1)[: len(inputs) * matrix.rows].reshape(-1, matrix.rows)

    def _normalise(self, norm: nn.Module, inputs: Floats, output: Floats) -> Floats:
        rowwise.run(self._kernels.library.lf_layer_norm, inputs, output, norm.weight, norm.bias, norm.eps)
        return output
