"""An entry's arrays as one run of bytes, and back."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

import mlx.core as mx
import numpy as np

from lungfish.engine.arrays import nbytes, require_memory, to_host
from lungfish.engine.state.draft_parts import DraftPart, Span
from lungfish.engine.state.kv import KV, TOKENS
from lungfish.engine.state.snapshot import Snapshot
from lungfish.messages.bulk import Packed, Tensor
from lungfish.messages.entry import Entry

_DTYPES = {
    "BOOL": mx.bool_,
    "U8": mx.uint8,
    "U16": mx.uint16,
    "U32": mx.uint32,
    "U64": mx.uint64,
    "I8": mx.int8,
    "I16": mx.int16,
    "I32": mx.int32,
    "I64": mx.int64,
    "F16": mx.float16,
    "BF16": mx.bfloat16,
    "F32": mx.float32,
    "F64": mx.float64,
    "C64": mx.complex64,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_DRAFT = "draft."
_LONGEST_AXIS = 2**31 - 1  # Of any array in MLX, and so of a payload.


def pack(
    setup: str, entry: Entry, layers: list[KV], snapshot: Snapshot | None, draft: tuple[str, DraftPart] | None = None
) -> Packed | None:
    """None if it is too large. The device gathers the bytes into one array, which the link reads in place.

    A drafter's part comes with the name of the drafter's own setup.
    """
    named = dict(_named(layers, snapshot))
    if draft:
        prefix, part = _draft_prefix(draft[0]), draft[1]
        named |= {prefix + name: array for name, array in _named(part.layers, part.snapshot)}
        notes = part.span._asdict() | {"outline": part.snapshot and part.snapshot.outline}
        named[f"{prefix}notes"] = mx.array(np.frombuffer(json.dumps(notes).encode(), np.uint8))
    if (size := nbytes(named.values())) > _LONGEST_AXIS:
        return None
    require_memory(2 * size)
    # Arrays of one shape are gathered by one op. Wide types go first, so that every tensor is aligned.
    groups: dict[tuple[int, str, tuple[int, ...]], dict[str, mx.array]] = defaultdict(dict)
    for name, array in named.items():
        groups[-array.itemsize, _DTYPE_NAMES[array.dtype], tuple(array.shape)][name] = array
    tensors: list[Tensor] = []
    pieces: list[mx.array] = []
    for (_, dtype, shape), arrays in sorted(groups.items()):
        tensors += [Tensor(name=name, dtype=dtype, shape=shape, size=array.nbytes) for name, array in arrays.items()]
        if tensors[-1].size:
            gathered = (mx.concatenate if shape else mx.stack)(list(arrays.values()))
            pieces.append(gathered.reshape(-1).view(mx.uint8))
    packed = Packed(setup=setup, entry=entry, tensors=tuple(tensors), outline=snapshot.outline if snapshot else None)
    if not pieces:
        return packed
    return packed.model_copy(update={"payload": to_host(mx.contiguous(mx.concatenate(pieces))).data})


def unpack(packed: Packed, shapes: list[KV]) -> tuple[list[KV], Snapshot | None]:
    """Raises KeyError or ValueError if the tensors are not those of a model with these full-attention layers."""
    arrays = _arrays(packed, lambda name: not name.startswith(_DRAFT))
    return _parts(arrays, shapes, packed.entry.end - packed.entry.start, packed.entry.end, packed.outline)


def unpack_draft(packed: Packed, setup: str, shapes: list[KV]) -> DraftPart | None:
    """The part of the drafter with that setup, if it wrote the entry. Raises as `unpack`."""
    prefix = _draft_prefix(setup)
    arrays = {name.removeprefix(prefix): it for name, it in _arrays(packed, lambda it: it.startswith(prefix)).items()}
    if not arrays:
        return None
    notes = json.loads(to_host(arrays.pop("notes")).tobytes())
    span = Span(*(notes[name] for name in Span._fields))
    return DraftPart(span, *_parts(arrays, shapes, span.taken, packed.entry.end, notes["outline"]))


def _draft_prefix(setup: str) -> str:
    return f"{_DRAFT}{setup}."


def _arrays(packed: Packed, wanted: Callable[[str], bool]) -> dict[str, mx.array]:
    arrays = {}
    for tensor, offset in zip(packed.tensors, accumulate((it.size for it in packed.tensors), initial=0), strict=False):
        if wanted(tensor.name):
            raw, dtype = mx.array(np.frombuffer(packed.payload, np.uint8, tensor.size, offset)), _DTYPES[tensor.dtype]
            shaped = raw.view(dtype).reshape(tensor.shape) if tensor.size else mx.zeros(tensor.shape, dtype)
            arrays[tensor.name] = shaped
    return arrays


def _parts(
    arrays: dict[str, mx.array], shapes: list[KV], tokens: int, end: int, outline: Any
) -> tuple[list[KV], Snapshot | None]:
    layers = [
        [_checked(arrays.pop(f"kv.{layer}.{part}"), like, tokens) for part, like in enumerate(kv)]
        for layer, kv in enumerate(shapes if tokens else [])
    ]
    rest = [arrays[f"state.{index}"] for index in range(len(arrays))]
    mx.eval(layers, rest)
    return layers, None if outline is None else Snapshot(end, outline, rest)


def _named(layers: list[KV], snapshot: Snapshot | None) -> Iterator[tuple[str, mx.array]]:
    for layer, kv in enumerate(layers):
        for part, array in enumerate(kv):
            yield f"kv.{layer}.{part}", array
    for index, array in enumerate(snapshot.arrays if snapshot else []):
        yield f"state.{index}", array


def _checked(array: mx.array, like: mx.array, tokens: int) -> mx.array:
    shape = (*like.shape[:TOKENS], tokens, like.shape[-1])
    if (array.dtype, tuple(array.shape)) != (like.dtype, shape):
        raise ValueError(f"KV is {array.dtype} {array.shape}, not {like.dtype} {shape}")
    return array
