"""An entry's arrays as one run of bytes, and back."""

from collections import defaultdict
from collections.abc import Iterator

import mlx.core as mx
import numpy as np

from lungfish.engine.arrays import nbytes, require_memory, to_host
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
_LONGEST_AXIS = 2**31 - 1  # Of any array in MLX, and so of a payload.


def pack(setup: str, entry: Entry, layers: list[KV], snapshot: Snapshot | None) -> Packed | None:
    """None if it is too large. The device gathers the bytes into one array, which the link reads in place."""
    named = dict(_named(layers, snapshot))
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
    arrays: dict[str, mx.array] = {}
    offset = 0
    for tensor in packed.tensors:
        raw = mx.array(np.frombuffer(packed.payload, np.uint8, tensor.size, offset))
        dtype = _DTYPES[tensor.dtype]
        arrays[tensor.name] = raw.view(dtype).reshape(tensor.shape) if tensor.size else mx.zeros(tensor.shape, dtype)
        offset += tensor.size
    tokens = packed.entry.end - packed.entry.start
    layers = [
        [_checked(arrays.pop(f"kv.{layer}.{part}"), like, tokens) for part, like in enumerate(kv)]
        for layer, kv in enumerate(shapes if tokens else [])
    ]
    rest = [arrays[f"state.{index}"] for index in range(len(arrays))]
    mx.eval(layers, rest)
    return layers, None if packed.outline is None else Snapshot(packed.entry.end, packed.outline, rest)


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
