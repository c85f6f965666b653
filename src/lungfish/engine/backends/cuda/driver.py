"""Replays a fixed run of kernels as a CUDA graph, through the driver and beside MLX.

An MLX op costs the host about 30 µs, which is longer than most kernels of a decode step run. A replay costs about as
much as one op, however many kernels it holds.
"""

import ctypes
import weakref
from collections.abc import Callable, Iterable
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import mlx.core as mx

from lungfish.engine.backends.cuda.compiler import Kernel, Launch, UnsupportedError

# From cuda.h.
STREAM_NON_BLOCKING = 1
EVENT_DISABLE_TIMING = 2
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


class KernelNode(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("blocks", c_uint * 3),
        ("threads", c_uint * 3),
        ("shared_bytes", c_uint),
        ("parameters", c_void_p),
        ("unused", c_void_p * 3),
    )


class Graph:
    def __init__(self, handle: c_void_p, destroy: Callable[[c_void_p], object]) -> None:
        self.handle = handle
        weakref.finalize(self, destroy, handle).atexit = False


class Driver:
    """Make and use it on the thread that runs MLX, after MLX's first evaluation."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        if not hasattr(self._library, "cuCtxWaitEvent"):
            raise UnsupportedError("the NVIDIA driver is older than CUDA 12.5")
        self._context = self._make("cuCtxGetCurrent")
        self._stream = self._make("cuStreamCreate", STREAM_NON_BLOCKING)
        self._before, self._after = (self._make("cuEventCreate", EVENT_DISABLE_TIMING) for _ in range(2))
        self._functions: dict[str, c_void_p] = {}

    def record(self, launches: Iterable[tuple[Launch, mx.array]], address: Callable[[mx.array], int]) -> Graph:
        """Each launch comes with the buffer for its result, and runs after the one before."""
        graph, last = self._make("cuGraphCreate", 0), None
        for launch, result in launches:
            values = [*(c_uint64(address(array)) for array in (*launch.inputs, result)), *map(c_int, launch.numbers)]
            parameters = (c_void_p * len(values))(*map(ctypes.addressof, values))
            node = KernelNode(
                self._function(launch.kernel, launch.shared_bytes),
                launch.blocks,
                (launch.threads, 1, 1),
                launch.shared_bytes,
                ctypes.addressof(parameters),
            )
            follows = (byref(last), c_size_t(1)) if last else (None, c_size_t(0))
            last = self._make("cuGraphAddKernelNode_v2", graph, *follows, byref(node))
        executable = self._make("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        self._call("cuGraphDestroy", graph)
        return Graph(executable, self._library.cuGraphExecDestroy)

    def replay(self, graph: Graph) -> None:
        """Queues the graph after all that MLX has submitted, and before all that it will. The host does not wait."""
        self._call("cuCtxRecordEvent", self._context, self._before)
        self._call("cuStreamWaitEvent", self._stream, self._before, 0)
        self._call("cuGraphLaunch", graph.handle, self._stream)
        self._call("cuEventRecord", self._after, self._stream)
        self._call("cuCtxWaitEvent", self._context, self._after)

    def _function(self, kernel: Kernel, shared_bytes: int) -> c_void_p:
        if kernel.name not in self._functions:
            module = self._make("cuModuleLoadData", kernel.cubin)
            function = self._functions[kernel.name] = self._make("cuModuleGetFunction", module, kernel.name.encode())
            self._call("cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
        return self._functions[kernel.name]

    def _make(self, name: str, *arguments: Any) -> c_void_p:
        handle = c_void_p()
        self._call(name, byref(handle), *arguments)
        return handle

    def _call(self, name: str, *arguments: Any) -> None:
        if code := getattr(self._library, name)(*arguments):
            text = ctypes.c_char_p(b"unknown error")
            self._library.cuGetErrorString(code, byref(text))
            # As MLX raises for a device's errors.
            raise RuntimeError(f"{name} failed: {(text.value or b'').decode()} ({code})")
