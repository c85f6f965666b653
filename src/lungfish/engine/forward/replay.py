"""Takes a wrong draft out of recurrent state in mlx-lm's code, with no second pass over the weights.

A drafted step records what each recurrent mixer was given, and what its projections gave. The mixer then runs again on
the tokens that were right, from the state that it had before, and its projections answer from the record.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.models.cache import ArraysCache

from lungfish.engine import patches
from lungfish.engine.forward.batch import Row


def mixers_of(model: nn.Module) -> list[nn.Module]:
    """Recurrent mixers are known by their short convolution."""
    return [it for it in model.modules() if any(isinstance(child, nn.Conv1d) for child in it.values())]


def recorded_per_token(model: nn.Module) -> int:
    """A bound, for any forward pass, on the bytes that a drafted token keeps for its replay."""
    parameters = (pair for mixer in mixers_of(model) for pair in tree_flatten(mixer.parameters()))
    projected = sum(len(array) for name, array in parameters if name.endswith("weight") and array.ndim == 2)
    return mx.float32.size * projected * 3 // 2  # The mixers' inputs are kept too.


class _Call:
    """One call of a mixer, for all rows of a batch."""

    def __init__(self, mixer: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self._mixer, self._arguments, self._keywords = mixer, arguments, keywords
        given = *arguments, *keywords.values()
        [self._cache] = (it for it in given if isinstance(it, ArraysCache))
        self._before = list(self._cache.cache)
        self._shape = next(it for it in given if isinstance(it, mx.array)).shape[:2]
        self._projections = [child for name, child in mixer.items() if "proj" in name and isinstance(child, nn.Module)]
        self._results: dict[int, mx.array] = {}

    def record(self, run: Callable[..., mx.array]) -> mx.array:
        def note(key: int, project: Callable[..., mx.array], x: mx.array) -> mx.array:
            result = project(x)
            if x.ndim == 3 and x.shape[:2] == self._shape:  # Others are small, and take one token at a time.
                self._results[key] = result
            return result

        with patches.around_calls((it, partial(note, id(it))) for it in self._projections):
            return run(*self._arguments, **self._keywords)

    def state_after(self, row: int, tokens: int) -> list[Any]:
        cache = ArraysCache(len(self._before))
        cache.cache = [None if array is None else array[row : row + 1] for array in self._before]

        def cut(value: Any) -> Any:
            if isinstance(value, mx.array):
                return value[row : row + 1, :tokens]
            return cache if value is self._cache else value

        def recall(key: int, *_: Any) -> Any:
            return cut(self._results[key])

        with patches.around_calls((it, partial(recall, id(it))) for it in self._projections if id(it) in self._results):
            self._mixer(*map(cut, self._arguments), **{name: cut(value) for name, value in self._keywords.items()})
        return [array if array is None else mx.contiguous(array) for array in cache.cache]


class Recording:
    """Of one call of the model, for rows of one length."""

    def __init__(self, mixers: Sequence[nn.Module], rows: Sequence[Row]) -> None:
        self._mixers = mixers
        self._rows = rows
        self._calls: list[_Call] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        def record(mixer: nn.Module, run: Callable[..., mx.array], *arguments: Any, **keywords: Any) -> mx.array:
            self._calls.append(_Call(mixer, arguments, keywords))
            return self._calls[-1].record(run)

        with patches.around_calls((mixer, partial(record, mixer)) for mixer in self._mixers):
            yield

    def replay(self, kept: Sequence[int]) -> None:
        for number, (row, tokens) in enumerate(zip(self._rows, kept, strict=True)):
            if self._calls and tokens < row.length:
                layers = [layer for layer in row.state.layers if layer.recurrent]
                for layer, call in zip(layers, self._calls, strict=True):
                    layer.hold(call.state_after(number, tokens))
                mx.async_eval(row.state.side_arrays())  # type: ignore[no-untyped-call]
