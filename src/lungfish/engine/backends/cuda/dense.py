"""Llama, Qwen2 and Qwen3 in five kernels a layer: replayed for a few tokens, and with cuBLAS for a long chunk."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import mlx.core as mx
import numpy as np
from mlx import nn

from lungfish.engine.backends.cuda.attention import MAX_SEQUENCES, Attention, buffers_of
from lungfish.engine.backends.cuda.compiler import Compiler, Launch, UnsupportedError
from lungfish.engine.backends.cuda.driver import Driver, Graph
from lungfish.engine.backends.cuda.launches import FEW_TOKENS, ceil_div, padded_tokens
from lungfish.engine.backends.cuda.projection import Projection
from lungfish.engine.pacing import keep_pace

FAMILIES = ("mlx_lm.models.llama", "mlx_lm.models.qwen2", "mlx_lm.models.qwen3")
KEPT_GRAPHS = 64  # One for each shape of step.
COPY_THREADS = 128

submit: Callable[..., None] = mx.async_eval


@dataclass(frozen=True, slots=True)
class Layer:
    qkv: Projection
    output: Projection
    gate_and_up: Projection
    down: Projection

    @classmethod
    def of(cls, compiler: Compiler, block: nn.Module) -> Self:
        attention, mlp = block.self_attn, block.mlp
        return cls(
            Projection(compiler, [attention.q_proj, attention.k_proj, attention.v_proj], norm=block.input_layernorm),
            Projection(compiler, [attention.o_proj], residual=True),
            Projection(compiler, [mlp.gate_proj, mlp.up_proj], norm=block.post_attention_layernorm, gated=True),
            Projection(compiler, [mlp.down_proj], residual=True),
        )


class DenseForward:
    """A `Forward` that writes KV in place, where MLX does not see it.

    So the layers are submitted before it returns: whatever is evaluated afterwards runs behind them, and reads the
    new KV. It also keeps the weights' addresses, so no weight may be read on the host, which would move it.
    """

    def __init__(self, model: nn.Module, compiler: Compiler) -> None:
        if type(model).__module__ not in FAMILIES:
            raise UnsupportedError(f"{type(model).__module__} is not a dense Llama or Qwen")
        if any(getattr(block, "use_sliding", False) for block in model.layers):
            raise UnsupportedError("sliding windows have no kernel")
        args, trunk = model.args, model.model
        head_size = getattr(args, "head_dim", None) or args.hidden_size // args.num_attention_heads
        self._embed = trunk.embed_tokens
        self._attention = Attention(compiler, [block.self_attn for block in model.layers], head_size)
        self._layers = [Layer.of(compiler, block) for block in model.layers]
        self._head = Projection(compiler, [model.get("lm_head", trunk.embed_tokens)], norm=trunk.norm)
        self._copy, self._address = compiler.kernel("copy", {}), compiler.kernel("address", {})

        # What a graph's kernels pass to each other. The first is the residual stream, on its way in and out.
        widths = (args.hidden_size, self._layers[0].qkv.columns, self._attention.columns, args.hidden_size)
        self._buffers = [mx.zeros((FEW_TOKENS, width), mx.bfloat16) for width in (*widths, args.intermediate_size)]
        self._addresses = self._find_addresses()
        self._driver = Driver()
        self._graph = lru_cache(KEPT_GRAPHS)(self._record)

    def __call__(self, tokens: mx.array, sequences: Sequence[list[Any]]) -> mx.array:
        if len(sequences) > MAX_SEQUENCES:
            groups = [slice(start, start + MAX_SEQUENCES) for start in range(0, len(sequences), MAX_SEQUENCES)]
            return mx.concatenate([self(tokens[group], sequences[group]) for group in groups])
        length = tokens.shape[1]
        enrolled = self._attention.enrol(sequences, length)
        if tokens.size > FEW_TOKENS:
            logits = self._long_chunk(tokens, enrolled)
        else:
            # MLX holds an op's inputs until it has run, and so none of this KV is freed under the graph.
            logits = mx.depends(self._replayed(tokens, enrolled), [it for own in sequences for it in buffers_of(own)])
            submit(logits)
        for caches in sequences:
            for cache in caches:
                cache.offset += length
        return logits

    def _replayed(self, tokens: mx.array, enrolled: list[mx.array]) -> mx.array:
        stream, embedded = self._buffers[0], self._embed(tokens)
        blocks = (ceil_div(embedded.size, 8 * COPY_THREADS), 1, 1)
        submit(enrolled, Launch(self._copy, [embedded, stream], [embedded.size], blocks, COPY_THREADS).run())
        self._driver.replay(self._graph(*tokens.shape))
        return self._head.launch(stream, tokens.size).run((*tokens.shape, self._head.columns))

    def _long_chunk(self, tokens: mx.array, enrolled: list[mx.array]) -> mx.array:
        x: mx.array = self._embed(mx.pad(tokens.flatten(), (0, padded_tokens(tokens.size) - tokens.size)))
        submit(enrolled, x)
        for index, layer in enumerate(self._layers):
            keep_pace([before := x])
            x = layer.output(self._attention(index, layer.qkv(x), *tokens.shape), x)
            x = layer.down(layer.gate_and_up(x), x)
            # MLX holds a layer's buffers until it has run, so the host stays one layer ahead at the most.
            submit(x)
            mx.eval(before)
        mx.eval(x)
        return self._head.launch(x, tokens.size).run((*tokens.shape, self._head.columns))

    def _record(self, sequences: int, length: int) -> Graph:
        return self._driver.record(self._launches(sequences, length), lambda array: self._addresses[id(array)])

    def _launches(self, sequences: int, length: int) -> Iterator[tuple[Launch, mx.array]]:
        tokens = sequences * length
        stream, qkv, attended, halfway, gated = self._buffers
        for index, layer in enumerate(self._layers):
            yield layer.qkv.launch(stream, tokens), qkv
            for stages in self._attention.passes(length):
                yield self._attention.launch(index, qkv, qkv, sequences, length, stages), attended
            yield layer.output.launch(attended, tokens, stream), halfway
            yield layer.gate_and_up.launch(halfway, tokens), gated
            yield layer.down.launch(gated, tokens, halfway), stream

    def _find_addresses(self) -> dict[int, int]:
        """Of every array that a graph uses, by its `id`."""
        arrays = {id(array): array for launch, result in self._launches(1, 1) for array in (*launch.inputs, result)}
        found = [Launch(self._address, [array], [], (1, 1, 1), 1).run((1,), mx.uint64) for array in arrays.values()]
        mx.eval(found)
        return {key: int(np.asarray(address)[0]) for key, address in zip(arrays, found, strict=True)}
