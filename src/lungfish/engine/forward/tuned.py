"""A described model on a back end's own ops. Kernels do not check sizes, so that is done here."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Protocol
from weakref import WeakSet

import mlx.core as mx
from mlx import nn

from lungfish.engine.architecture import describe
from lungfish.engine.architecture.layers import Decoder
from lungfish.engine.architecture.weights import Linear, Norm, Quantisation
from lungfish.engine.arrays import joined
from lungfish.engine.errors import UnsupportedError
from lungfish.engine.forward.batch import Batch, Drafting, Forward, Output, Replay, Row, Tap
from lungfish.engine.state import Buffers, Layout


class Program(Protocol):
    """A `Decoder` on one device. Activations have a row for each token."""

    dtype: mx.Dtype  # Of activations and KV.
    most_rows: int

    def embed(self, ids: mx.array, table: Linear) -> mx.array:
        """It reads nothing outside the table, whatever the ids."""

    def run(self, stream: mx.array, layer_inputs: mx.array | None, rows: Sequence[Row], layers: range) -> mx.array:
        """Writes the rows' state in place. That is done once the result has been evaluated."""

    def run_drafted(self, stream: mx.array, rows: Sequence[Row]) -> tuple[mx.array, Replay]:
        """Through all layers. Recurrent ones keep their projections, and leave their state for the replay to write."""

    def norm(self, x: mx.array, norm: Norm) -> mx.array:
        """This and `project` are for what lies outside the layers."""

    def project(self, x: mx.array, linear: Linear) -> mx.array: ...

    def stage(self, stream: mx.array) -> None:
        """The next run may be of this stream, which has at most MIN_CHUNK tokens."""

    def drafting(self) -> Drafting | None: ...


class TunedForward(Forward):
    steps = "fast"
    ragged = True
    in_place = True
    replays = True

    def __init__(
        self, model: nn.Module, layout: Layout, program_for: Callable[[Decoder], Program], room: int = sys.maxsize
    ) -> None:
        """It adds at most `room` bytes to the weights. Raises UnsupportedError."""
        self._decoder = replace(described(model, layout), room=room)
        self._program = program_for(self._decoder)
        likes = [layer.like for layer in layout.new_state().layers]
        if misfit := misfit_of(self._decoder, Buffers(likes, 0, range(0)), self._program.dtype):
            raise UnsupportedError(misfit)
        self._recurrent = self._decoder.recurrent
        self._expected: tuple[mx.array, mx.array] | None = None  # Ids, and their embeddings.
        self._checked: WeakSet[Buffers] = WeakSet()

    def compute(self, batch: Batch, tap: Tap | None) -> Output:
        program, spans = self._program, list(batch.spans())
        for row in batch.rows:
            self._check(row)
        expected, self._expected = self._expected, None
        stream = expected[1] if expected and expected[0] is batch.inputs else self._embedded(batch.inputs)
        replay = Output.replay
        layers = self._decoder.layers_to_last_state if batch.state_only else range(len(self._decoder.layers))
        if batch.hidden is not None:
            stream = self._fused(stream, self._activations(batch.hidden))
        if batch.drafted and self._recurrent:
            stream, replay = program.run_drafted(stream, batch.rows)
        elif len(spans) <= program.most_rows:
            stream = self._through_layers(stream, batch.inputs, batch.rows, layers, tap, 0)
        else:
            results = []
            for at in range(0, len(spans), program.most_rows):
                rows, places = zip(*spans[at : at + program.most_rows], strict=True)
                own = slice(places[0].start, places[-1].stop)
                results.append(self._through_layers(stream[own], batch.inputs[own], rows, layers, tap, own.start))
            stream = joined(results)
        for row in batch.rows:
            row.state.shrink_windows()
        if batch.state_only:
            return Output(None, None, [stream], replay)
        hidden = program.norm(stream, self._decoder.norm)
        if (asked := batch.asked(hidden)) is None:
            return Output(None, hidden, [stream], replay)
        logits = program.project(asked, self._decoder.head)
        if limit := self._decoder.logit_limit:
            logits = limit * mx.tanh(logits / limit)
        return Output(logits, hidden, [], replay)

    def expect(self, ids: mx.array) -> None:
        self._expected = ids, self._embedded(ids)
        self._program.stage(self._expected[1])

    @cached_property
    def drafting(self) -> Drafting | None:
        return self._program.drafting()

    def _fused(self, embedded: mx.array, hidden: mx.array) -> mx.array:
        program, fusion = self._program, self._decoder.fusion
        assert fusion
        halves = [program.norm(embedded, fusion.embedding_norm), program.norm(hidden, fusion.hidden_norm)]
        return program.project(mx.concatenate(halves, axis=1), fusion.projection)

    def _embedded(self, inputs: mx.array) -> mx.array:
        decoder = self._decoder
        stream = self._looked_up(inputs, decoder.embedding) if inputs.ndim == 1 else self._activations(inputs)
        return stream if decoder.embedding_scale == 1 else stream * decoder.embedding_scale

    def _looked_up(self, ids: mx.array, table: Linear) -> mx.array:
        return self._program.embed(ids.astype(mx.uint32), table)

    def _activations(self, given: mx.array) -> mx.array:
        if given.shape[1:] != (self._decoder.width,):
            raise ValueError(f"Embeddings need {self._decoder.width} features, not {given.shape[1:]}.")
        return mx.contiguous(given.astype(self._program.dtype))

    def _layer_inputs(self, stream: mx.array, inputs: mx.array) -> mx.array | None:
        """An image's embeddings take those of token 0."""
        if (own := self._decoder.layer_inputs) is None:
            return None
        looked_up = self._looked_up(inputs if inputs.ndim == 1 else mx.zeros(len(inputs)), own.table)
        projected = self._program.project(stream, own.projection).reshape(-1, own.norm.weight.size)
        return self._program.norm(projected, own.norm).reshape(looked_up.shape) + looked_up * own.table_scale

    def _through_layers(
        self, stream: mx.array, inputs: mx.array, rows: Sequence[Row], layers: range, tap: Tap | None, first: int
    ) -> mx.array:
        layer_inputs = self._layer_inputs(stream, inputs)
        if tap is None:
            return self._program.run(stream, layer_inputs, rows, layers)
        for number in layers:
            after = self._program.run(stream, layer_inputs, rows, layers[number : number + 1])
            stream = self._activations(tap(number, first, after))
        return stream

    def _check(self, row: Row) -> None:
        buffers = row.state.buffers()
        if buffers not in self._checked:
            if misfit := misfit_of(self._decoder, buffers, self._program.dtype):
                raise ValueError(f"A sequence's state does not fit the model: {misfit}.")
            self._checked.add(buffers)


def described(model: nn.Module, layout: Layout) -> Decoder:
    """With the form that its KV has in that layout. Raises UnsupportedError."""
    forms = {number: Quantisation("affine", layout.kv_bits, size) for number, size in layout.group_sizes.items()}
    return replace(describe(model), quantised_kv=forms)


def misfit_of(decoder: Decoder, buffers: Buffers, dtype: mx.Dtype) -> str | None:
    """How each layer's arrays of state differ from what its op takes, if they do."""
    states = decoder.states(buffers.capacity, len(buffers.window), dtype)
    if len(buffers.layers) != len(states):
        return f"it has {len(buffers.layers)} layers, not {len(states)}"
    for arrays, wanted in zip(buffers.layers, states, strict=True):
        if (found := [(array.shape, array.dtype) for array in arrays]) != wanted:
            return f"a layer keeps {found}, and its op takes {wanted}"
    return None
