"""The one way for an array's values to reach the host."""

from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray


def to_host(array: mx.array) -> NDArray[Any]:
    """Waits for the array, and gives a view of it.

    MLX reports an asynchronous error once, to the first reader. NumPy would swallow it and return the unwritten buffer.
    """
    mx.eval(array)
    return np.asarray(array)  # noqa: TID251
