"""Joins matrices, so that one product takes the place of several. No weight is held twice.

The joined array takes over the memory, and mlx-lm's model is left with views of it. Matrices are joined along their
first axis, since only then are the views contiguous, as MLX's products need them to be.
A joined matrix has none of its parts' adapters. Those are small, and are joined in a copy.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from lungfish.engine.architecture.adapters import joined_weights
from lungfish.engine.architecture.weights import Adapter, Linear
from lungfish.engine.arrays import materialise, nbytes

_FIELDS = ("weight", "scales", "minima", "bias")
_ROW_STEP = 128  # MLX's fastest quantised products on CUDA take only multiples of this, and Metal's of its divisors.
_ALIGNMENT = 16  # The bytes of the widest load.


@dataclass
class Room:
    """The bytes that are left for what joining holds twice."""

    left: int

    def take(self, size: int) -> bool:
        """For good, if that much is left."""
        if fits := size <= self.left:
            self.left -= size
        return fits


def can_join(linears: Sequence[Linear], room: Room) -> bool:
    """Whether they have one form, and the room holds the largest of the joined arrays beside its parts."""
    in_stack = linears[0].weight.ndim > 2
    forms = [
        (it.quantisation, it.columns, in_stack and it.rows, {name: array.dtype for name, array in _arrays(it).items()})
        for it in linears
    ]
    if any(form != forms[0] for form in forms):
        return False
    return all(
        nbytes(parts) <= room.left and not any(part.nbytes % _ALIGNMENT for part in parts[:-1])
        for parts in _parts(linears).values()
    )


def side_by_side(linears: Sequence[Linear]) -> Linear:
    """One matrix with all their rows, and perhaps spare ones after those."""
    return _joined(linears, spare=-sum(linear.rows for linear in linears) % _ROW_STEP)


def stacked(linears: Sequence[Linear]) -> Linear:
    """One stack of experts. The first must be a stack, and the others may be single matrices."""
    return _joined(linears, spare=0)


def halves(stack: Linear) -> tuple[Linear, Linear]:
    views: dict[str, Any] = {name: mx.split(array, 2) for name, array in _arrays(stack).items()}
    mx.eval(views)
    first, second = (replace(stack, **{name: pair[half] for name, pair in views.items()}) for half in range(2))
    return first, second


def joined_adapter(linears: Sequence[Linear], rows: int, dtype: mx.Dtype, room: Room) -> Adapter | None:
    """For a matrix of that many rows, which starts with theirs. None if they have none, or the copy does not fit.

    It has the activations' `dtype` and a scale of 1, so applying it takes only its two products.
    """
    weights = joined_weights(linears, rows, dtype)
    if not weights or not room.take(nbytes(weights)):
        return None
    mx.eval(weights)
    return Adapter(Linear(weights[0]), Linear(weights[1]))


def _arrays(linear: Linear) -> dict[str, mx.array]:
    return {name: array for name in _FIELDS if (array := getattr(linear, name)) is not None}


def _parts(linears: Sequence[Linear]) -> dict[str, list[mx.array]]:
    return {name: [getattr(linear, name) for linear in linears] for name in _arrays(linears[0])}


def _joined(linears: Sequence[Linear], spare: int) -> Linear:
    if len(linears) == 1:
        return replace(linears[0], adapter=None)
    wholes: dict[str, Any] = {name: _absorb(parts, spare) for name, parts in _parts(linears).items()}
    return replace(linears[0], adapter=None, **wholes)


def _absorb(parts: list[mx.array], spare: int) -> mx.array:
    row = parts[0].shape[1:]
    whole = mx.concatenate([*(part.reshape(-1, *row) for part in parts), mx.zeros((spare, *row), parts[0].dtype)])
    materialise([whole])
    start = 0
    for part in parts:
        count = len(part) if part.ndim == whole.ndim else 1
        part[:] = whole[start : start + count].reshape(part.shape)  # It is the model's own object.
        start += count
    mx.eval(parts)
    mx.clear_cache()
    return whole
