"""The host's allocator: whether it would refuse, and making it give back what is freed."""

import ctypes
import mmap
import sys

from lungfish.sizes import format_size

# From malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_glibc = _libc if hasattr(_libc, "malloc_trim") else None


def require(size: int) -> None:
    """Raises MemoryError if the system would refuse that much, as under `ulimit` or strict overcommit. Uses none."""
    try:
        mmap.mmap(-1, max(1, size), mmap.MAP_PRIVATE).close()
    except OSError as error:
        raise MemoryError(f"The system refused {format_size(size)} of memory.") from error


def restrain() -> None:
    """Left alone, malloc learns to keep buffers of up to 32 MiB on its heaps, where a growing KV cache leaves holes."""
    if _glibc:
        _glibc.mallopt(_M_MMAP_THRESHOLD, 256 * 1024)
        _glibc.mallopt(_M_TRIM_THRESHOLD, 2 * 2**20)
        _glibc.mallopt(_M_ARENA_MAX, 2)


def trim() -> None:
    if _glibc:
        _glibc.malloc_trim(0)
