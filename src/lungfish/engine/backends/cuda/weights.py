"""Reads weights onto the GPU with several threads, where MLX uses one. It is most of the pause after a crash."""

import json
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten, tree_unflatten

from lungfish.engine.backends.cuda.driver import Driver
from lungfish.engine.patches import TensorSource

PIECE_BYTES = 4 * 2**20
MOST_THREADS = 12


class _Piece(NamedTuple):
    file: BinaryIO
    start: int
    size: int
    address: int


def read_weights(model: nn.Module, stored: Sequence[TensorSource], driver: Driver) -> None:
    """Weights that mlx-lm computes from the files' tensors, as for some unconverted models, are left to MLX."""
    sources = {id(source.array): source for source in stored}
    parameters = dict(tree_flatten(model.parameters()))
    direct = {id(array): mx.zeros(array.shape, array.dtype) for array in parameters.values() if id(array) in sources}
    addresses = driver.addresses(list(direct.values())) if direct else []
    with ExitStack() as stack:
        opened = cache(lambda path: _with_starts(stack.enter_context(Path.open(path, "rb"))))
        pieces: deque[_Piece] = deque()
        for key, address in zip(direct, addresses, strict=True):
            file, starts = opened(sources[key].file)
            pieces += _pieces(file, starts[sources[key].name], direct[key].nbytes, address)
        threads = min(MOST_THREADS, os.cpu_count() or 1)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(_copy, [pieces] * threads, [driver] * threads))
    # The kernels take every weight to be contiguous.
    arrays = [(name, direct[id(it)] if id(it) in direct else mx.contiguous(it)) for name, it in parameters.items()]
    model.update(tree_unflatten(arrays))


def _with_starts(file: BinaryIO) -> tuple[BinaryIO, dict[str, int]]:
    """Where each tensor starts, which neither MLX nor the safetensors library will say. MLX has checked the header."""
    length = int.from_bytes(file.read(8), "little")
    header = json.loads(file.read(length))
    return file, {name: 8 + length + it["data_offsets"][0] for name, it in header.items() if name != "__metadata__"}


def _pieces(file: BinaryIO, start: int, size: int, address: int) -> Iterator[_Piece]:
    for done in range(0, size, PIECE_BYTES):
        yield _Piece(file, start + done, min(PIECE_BYTES, size - done), address + done)


def _copy(pieces: deque[_Piece], driver: Driver) -> None:
    with driver.staging(PIECE_BYTES) as (memory, send), suppress(IndexError):
        while piece := pieces.popleft():
            if os.preadv(piece.file.fileno(), [memory[: piece.size]], piece.start) != piece.size:
                raise OSError(f"{piece.file.name} is shorter than its header says")
            send(piece.address, piece.size)
