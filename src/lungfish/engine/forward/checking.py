"""Compares a way of stepping with mlx-lm's plain call.

It goes layer by layer, and hands each layer the reference's input. So rounding cannot add up, or change the experts of
later layers, and the tolerance can be tight enough for a mistake in one layer to show.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, chain, count
from typing import TypeVar

import mlx.core as mx
import numpy as np
from mlx import nn
from numpy.typing import NDArray

from lungfish.engine.arrays import joined, to_host
from lungfish.engine.forward.batch import Batch, Forward
from lungfish.engine.forward.plain import PlainForward
from lungfish.engine.measure import is_out_of_memory
from lungfish.engine.state import Layout, State

# The two sequences' tokens in each step. Back ends choose their kernels by a step's size, so these reach every kernel.
_PROMPTS = (5, 5)
_DECODING = ((1, 1), (1, 1), (1, 1), (3, 3)) * 4  # Only these give logits.
_CHUNKS = ((13, 1), (1, 20), (1, 70))
_DRAFTED, _KEPT = (4, 4), (1, 2)
_LONG = 64  # A chunk past this is judged in halves.
_BEFORE_BLOCK_END = 245  # The steps from here cross a block boundary.
_BEFORE_WRAP = 11  # The steps from this far short of a window's size wrap it, in the midst of single tokens.
_COLUMNS = 2048
_LOGITS = -1  # In place of a layer's number.

# Of what a layer adds to the residual stream, or of the spread of the logits.
_TOLERANCE = 0.1
_FLOAT32_TOLERANCE = 0.02  # Not where inputs are rounded to 8 bits, since the last bit of one can then move it a step.
# The share of tokens that may be off. Rounding can give a token other experts in this very layer.
_EXCUSED, _EXCUSED_WITH_EXPERTS = 0.2, 0.75


@dataclass(frozen=True)
class _Script:
    """One sequence's part in the trial."""

    start: int  # Its state up to here is made up.
    tokens: list[int]
    lengths: tuple[int, ...]  # In each step.

    @property
    def decoded(self) -> slice:
        return slice(self.lengths[0], sum(self.lengths[: 1 + len(_DECODING)]))

    def groups(self) -> dict[str, list[int]]:
        """The tokens that are judged together. A chunk's first is in none, since it is much like a single token."""
        groups = defaultdict(list)
        for length, first in zip(self.lengths, accumulate(self.lengths, initial=0), strict=False):
            for column in range(1, length) if length > 1 else [0]:
                groups[_kind_of_token(length, column)].append(first + column)
        return groups


def _kind_of_token(length: int, column: int) -> str:
    if length > _LONG:
        return f"the {'first' if column < length // 2 else 'second'} half of a long chunk"
    if length > max(_PROMPTS):
        return "a short chunk"
    return "a few tokens" if length > 1 else "single tokens"


T = TypeVar("T")
Results = dict[int, mx.array]  # By layer: a row for each token.


class Checker:
    def __init__(
        self,
        model: nn.Module,
        layout: Layout,
        vocabulary: int,
        dtype: mx.Dtype,
        limit: int,
        room: int,
        rounds_inputs: bool = False,
    ) -> None:
        """No sequence in the check is longer than `limit` tokens, or takes more than a part of `room` bytes."""
        self._plain = PlainForward(model)
        self._layout = layout
        self._dtype = dtype
        self._tolerance = _FLOAT32_TOLERANCE if dtype == mx.float32 and not rounds_inputs else _TOLERANCE
        self._excused = _EXCUSED_WITH_EXPERTS if has_experts(model) else _EXCUSED
        self._steps = [_PROMPTS, *_DECODING, *_CHUNKS]
        while max(map(sum, zip(*self._steps, strict=True))) > limit:
            self._steps.pop()
        early, late = zip(*self._steps, strict=True)
        random = np.random.default_rng(0)
        late_start = min(_late_start(layout, room), limit - sum(late))
        self._scripts = [
            _Script(start, (random.integers(33, 127, sum(lengths)) % vocabulary).tolist(), lengths)
            for start, lengths in ((0, early), (late_start, late))
        ]

    def flaw(self, forward: Forward) -> str | None:
        """What is wrong with it, if anything."""
        expected = self._expected
        if isinstance(found := _tried(forward, partial(self._trial, forward, expected)), str):
            return found
        return next(chain.from_iterable(map(self._flaws, self._scripts, found, expected)), None)

    def replay_flaw(self, forward: Forward) -> str | None:
        """What is wrong with the recurrent state that it leaves after a wrong draft, if anything.

        That must lie much nearer to the state of the right tokens alone than the state of the whole draft does.
        """
        steps = (_KEPT, None), (_DRAFTED, None), (_DRAFTED, _KEPT)
        if isinstance(states := _tried(forward, lambda: [self._recurrent_state(forward, *it) for it in steps]), str):
            return states
        sound = (
            _length(replayed - right) <= _length(whole - right) / 2
            for right, whole, replayed in zip(*states, strict=True)
        )
        return None if all(sound) else "a replay leaves other state than the right tokens do"

    def _recurrent_state(
        self, forward: Forward, lengths: Sequence[int], kept: Sequence[int] | None
    ) -> list[NDArray[np.float32]]:
        """A sample of each array, after a short prompt and one more step."""
        states = [self._layout.new_state() for _ in self._scripts]
        for step, counts in ((_PROMPTS, None), (lengths, kept)):
            rows = zip(states, self._scripts, step, strict=True)
            batch = Batch.of([(state, script.tokens[state.computed :][:length]) for state, script, length in rows])
            output = forward(replace(batch, drafted=bool(counts)))
            mx.eval(output.logits, output.state)
            if counts:
                output.replay(counts)
            for state, tokens in zip(states, counts or step, strict=True):
                state.commit(tokens)
        arrays = (array for state in states for array in state.side_arrays())
        return [to_host(array.flatten()[:: array.size // _COLUMNS | 1].astype(mx.float32) + 0) for array in arrays]

    @cached_property
    def _expected(self) -> list[Results]:
        return [self._reference(script) for script in self._scripts]

    def _reference(self, script: _Script) -> Results:
        state = self._state(script)
        seen: dict[int, list[mx.array]] = defaultdict(list)

        def note(layer: int, _: int, stream: mx.array) -> mx.array:
            seen[layer].append(stream)
            mx.eval(stream)
            return stream

        results, decoded = {}, script.decoded
        # Three passes, and not one for each step, since on a GPU each unpacks every weight.
        for place in (slice(decoded.start), decoded, slice(decoded.stop, None)):
            if tokens := script.tokens[place]:
                output = self._plain(Batch.of([(state, tokens)], wants_logits=place is decoded), note)
                mx.eval(output.state)
                state.commit(len(tokens))
                if output.logits is not None:
                    results[_LOGITS] = _thinned(output.logits)
                del output
        results = {layer: joined(parts) for layer, parts in seen.items()} | results
        mx.eval(results)
        return results

    def _trial(self, forward: Forward, expected: list[Results]) -> list[Results]:
        states = [self._state(script) for script in self._scripts]
        found: list[dict[int, list[mx.array]]] = [defaultdict(list) for _ in states]
        done = [0] * len(states)

        def swap(batch: Batch, layer: int, first: int, stream: mx.array) -> mx.array:
            instead = []
            for number, (row, span) in enumerate(batch.spans()):
                if first <= span.start < first + len(stream):
                    found[number][layer].append(stream[span.start - first : span.stop - first])
                    instead.append(expected[number][layer][done[number] : done[number] + row.length])
            mx.eval(stream)
            return joined(instead)

        for lengths in self._steps:
            rows = zip(states, self._scripts, done, lengths, strict=True)
            tokens = [(state, script.tokens[at : at + length]) for state, script, at, length in rows]
            batch = Batch.of(tokens, wants_logits=lengths in _DECODING)
            output = forward(batch, partial(swap, batch))
            mx.eval(output.state, [] if output.logits is None else output.logits)
            logits = None if output.logits is None else _thinned(output.logits)
            for number, (row, span) in enumerate(batch.spans()):
                row.state.commit(row.length)
                done[number] += row.length
                if logits is not None:
                    found[number][_LOGITS].append(logits[span])
        return [{layer: joined(parts) for layer, parts in each.items()} for each in found]

    def _state(self, script: _Script) -> State:
        seeds = count()

        def make(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
            if not mx.issubdtype(dtype, mx.floating):
                return mx.zeros(shape, dtype)
            return mx.random.normal(shape, key=mx.random.key(next(seeds))).astype(dtype)

        state = self._layout.new_state()
        if script.start:
            state.invent(script.start, make)
        return state

    def _flaws(self, script: _Script, found: Results, expected: Results) -> Iterator[str]:
        layer_input: NDArray[np.float32] | int = 0
        for layer in expected:
            right = to_host(expected[layer].astype(mx.float32))
            miss = _length(to_host(found[layer].astype(mx.float32)) - right)
            baseline = right.mean(axis=-1, keepdims=True) if layer == _LOGITS else layer_input
            # Where a layer adds little to a large stream, the stream's own rounding would outweigh it.
            rounding = 2 * mx.finfo(self._dtype).eps * _length(right)
            errors = np.maximum(miss - rounding, 0) / (_length(right - baseline) + 1e-9)
            layer_input = right
            first, place = (script.decoded.start, "the logits are") if layer == _LOGITS else (0, f"layer {layer} is")
            for name, tokens in script.groups().items():
                group = [errors[token - first] for token in tokens if 0 <= token - first < len(errors)]
                error = np.quantile(group, 1 - self._excused) if group else 0
                if np.isnan(error) or error >= self._tolerance:
                    yield f"{place} off by {error:.0%} on {name}"


def _tried(forward: Forward, trial: Callable[[], list[T]]) -> list[T] | str:
    """Its results, or the exception that it raised."""
    try:
        return trial()
    except Exception as error:
        if is_out_of_memory(error):  # That is no flaw of this way of stepping.
            raise
        return f"{type(error).__name__}: {error}"
    finally:
        forward.separate()


def has_experts(model: nn.Module) -> bool:
    return any("expert" in name or "switch" in name for name, _ in model.named_modules())


def _thinned(logits: mx.array) -> mx.array:
    """Both ends of the vocabulary and some of its middle. All the check's logits would take more than any step does."""
    size = logits.shape[-1]
    columns = np.arange(size)
    kept = (columns < _COLUMNS) | (columns >= size - _COLUMNS) | (columns % (size // _COLUMNS | 1) == 0)
    thinned = mx.take(logits, mx.array(columns[kept]), axis=-1)
    mx.eval(thinned)
    return thinned


def _late_start(layout: Layout, room: int) -> int:
    """Where the second sequence's made-up state ends."""
    if layout.opaque:
        return 0
    start = max(_BEFORE_BLOCK_END, layout.widest_window - _BEFORE_WRAP)
    per_token = sum(layer.size().per_token for layer in layout.new_state().layers)
    return start if 2 * start * per_token < room else _BEFORE_BLOCK_END


def _length(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    lengths: NDArray[np.float32] = np.linalg.norm(rows, axis=-1)
    return lengths
