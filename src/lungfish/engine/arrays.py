"""Reading, evaluating and sizing MLX's arrays."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from lungfish.memory import malloc


def to_host(array: mx.array) -> NDArray[Any]:
    """Waits for the array, and gives a view of it. This is the one way for its values to reach the host.

    MLX reports an asynchronous error once, to the first reader. NumPy would swallow it and return the unwritten buffer.
    """
    mx.eval(array)
    return np.asarray(array)  # noqa: TID251


@dataclass(frozen=True)
class Fetch:
    """Tokens on their way to the host. Evaluate `pending` in the background, and `read` them when they are needed."""

    pending: mx.array
    destination: NDArray[Any] | None = None  # Where evaluating puts them, unless they are `pending` itself.

    def read(self) -> list[int]:
        mx.eval(self.pending)
        tokens: list[int] = (to_host(self.pending) if self.destination is None else self.destination).tolist()
        return tokens


def joined(arrays: list[mx.array]) -> mx.array:
    return arrays[0] if len(arrays) == 1 else mx.concatenate(arrays)


def float_rows(layer: Any, rows: mx.array | slice) -> mx.array:
    """Of a linear layer's or an embedding's weights, in float32."""
    weight: mx.array = layer.weight[rows]
    if "scales" in layer:
        scales, minima = layer.scales[rows], None
        if layer.get("biases") is not None:  # MLX would round the result to their type.
            scales, minima = scales.astype(mx.float32), layer.biases[rows].astype(mx.float32)
        weight = mx.dequantize(weight, scales, minima, layer.group_size, layer.bits, layer.mode)
    return weight.astype(mx.float32)


def nbytes(arrays: Iterable[mx.array]) -> int:
    return sum(array.nbytes for array in arrays)


def materialise(arrays: list[mx.array]) -> None:
    """Evaluates, and waits until the inputs are freed, which on a GPU comes a little later."""
    require_memory(2 * nbytes(arrays))  # Their blank parts are made first, and then copied in.
    mx.eval(arrays)
    mx.synchronize()


def on_cpu() -> bool:
    return bool(mx.default_device() == mx.cpu)


def on_cuda() -> bool:
    return mx.cuda.is_available() and not on_cpu()


def require_memory(size: int) -> None:
    """Raises MemoryError ahead of a refused allocation. On a GPU MLX raises by itself, but on CPU it crashes."""
    if on_cpu():
        malloc.require(size)
