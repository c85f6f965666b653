"""Makes glibc's malloc give freed memory back, so that a process's resident size follows what it holds."""

import ctypes
import sys

# From malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_glibc = _libc if hasattr(_libc, "malloc_trim") else None


def restrain() -> None:
    """Left alone, malloc learns to keep buffers of up to 32 MiB on its heaps, where a growing KV cache leaves holes."""
    if _glibc:
        _glibc.mallopt(_M_MMAP_THRESHOLD, 256 * 1024)
        _glibc.mallopt(_M_TRIM_THRESHOLD, 2 * 2**20)
        _glibc.mallopt(_M_ARENA_MAX, 2)


def trim() -> None:
    if _glibc:
        _glibc.malloc_trim(0)
