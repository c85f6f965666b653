"""Runs kernels through the driver, on a stream beside MLX's.

An MLX op costs the host about 30 µs, which is longer than most kernels of a decode step run. Replaying a graph costs
about as much as one op, however many kernels it holds.
"""

import ctypes
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from lungfish.engine.arrays import to_host
from lungfish.engine.backends.cuda.blas import Blas
from lungfish.engine.backends.cuda.compiler import Compiler, Kernel
from lungfish.engine.backends.cuda.launches import Launch, Product
from lungfish.engine.errors import UnsupportedError

# From cuda.h.
STREAM_NON_BLOCKING = 1
EVENT_DISABLE_TIMING = 2
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
NOT_READY = 600
PROGRAMMATIC_EDGE = (1, 0, 1)  # A `CUgraphEdgeData` by which a kernel may start once the one before lets it.

HOPPER = 90
ADDRESS_BATCHES = (1, 64)  # One address alone is 8 bytes, which MLX keeps where the host can read it.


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
    """Make and use it on the thread that runs MLX. Each launch is given with the addresses of its pointers."""

    def __init__(self, kernel_folder: Path) -> None:
        info = mx.device_info()
        self._architecture = 10 * int(info["compute_capability_major"]) + int(info["compute_capability_minor"])
        self.compiler = Compiler(kernel_folder, self._architecture)
        self._library = ctypes.CDLL("libcuda.so.1")
        if not hasattr(self._library, "cuCtxWaitEvent"):
            raise UnsupportedError("the NVIDIA driver is older than CUDA 12.5")
        self._unused = mx.zeros(8)
        mx.eval(self._unused)  # It makes MLX's context this thread's.
        self._context = self._make("cuCtxGetCurrent")
        self._stream = self._make("cuStreamCreate", STREAM_NON_BLOCKING)
        self._before, self._after = (self._make("cuEventCreate", EVENT_DISABLE_TIMING) for _ in range(2))
        self._functions: dict[Kernel, c_void_p] = {}

    def as_op(self, launch: Launch, shape: tuple[int, ...] = (8,), dtype: mx.Dtype = mx.bfloat16) -> mx.array:
        """A launch on MLX's arrays, as a lazy MLX op. One that works in place has a dummy result, to evaluate."""
        return mx.fast.precompiled_cuda_kernel(
            name=launch.kernel.name,
            compiled_source=launch.kernel.cubin.result(),
            inputs=[pointer if isinstance(pointer, mx.array) else self._unused for pointer in launch.pointers[:-1]],
            output_shapes=[shape],
            output_dtypes=[dtype],
            scalars=launch.numbers,
            grid=(launch.blocks[0] * launch.threads, launch.blocks[1], launch.blocks[2]),
            threadgroup=(launch.threads, 1, 1),
            shared_memory=launch.shared_bytes,
        )[0]

    def addresses(self, arrays: Sequence[mx.array]) -> list[int]:
        """Waits for the arrays. An address holds until the array is freed or the host reads it, which moves it."""
        count = ADDRESS_BATCHES[len(arrays) > 1]
        kernel = self.compiler.kernel("address", **{"EACH_ARRAY(F)": " ".join(f"F({n})" for n in range(count))})
        padded = [*arrays, *[None] * (-len(arrays) % count)]
        found = [
            self.as_op(Launch(kernel, [*padded[at : at + count], None], [], (1, 1, 1), 1), (count,), mx.uint64)
            for at in range(0, len(padded), count)
        ]
        addresses: list[int] = to_host(mx.concatenate(found))[: len(arrays)].tolist()
        self.raise_errors()
        return addresses

    @contextmanager
    def in_order(self) -> Iterator[None]:
        """What is queued meanwhile runs after all that MLX has submitted, and before all that it submits later."""
        self._call("cuCtxRecordEvent", self._context, self._before)
        self._call("cuStreamWaitEvent", self._stream, self._before, 0)
        try:
            yield
        finally:
            self._call("cuEventRecord", self._after, self._stream)
            self._call("cuCtxWaitEvent", self._context, self._after)

    def upload(self, address: int, data: bytes) -> None:
        """The driver takes its own copy before it returns."""
        self._call("cuMemcpyHtoDAsync_v2", c_uint64(address), data, c_size_t(len(data)), self._stream)

    def run(self, work: Launch | Product, addresses: Sequence[int]) -> None:
        if isinstance(work, Product):
            self._blas.multiply(work, addresses)
            return
        values, parameters = _parameters(work, addresses)
        shape = *work.blocks, work.threads, 1, 1, work.shared_bytes
        self._call("cuLaunchKernel", self._function(work), *shape, self._stream, parameters, None)
        del values

    def record(self, launches: Iterable[tuple[Launch, Sequence[int]]]) -> Graph:
        """Each runs after the one before."""
        edge = (c_ubyte * 8)(*PROGRAMMATIC_EDGE if self._architecture >= HOPPER else ())
        graph, last = self._make("cuGraphCreate", 0), None
        for launch, addresses in launches:
            values, parameters = _parameters(launch, addresses)
            shape = launch.blocks, (launch.threads, 1, 1), launch.shared_bytes
            node = KernelNode(self._function(launch), *shape, ctypes.addressof(parameters))
            added = self._make("cuGraphAddKernelNode_v2", graph, None, c_size_t(0), byref(node))
            del values
            if last:
                self._call("cuGraphAddDependencies_v2", graph, byref(last), byref(added), edge, c_size_t(1))
            last = added
        executable = self._make("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        self._call("cuGraphDestroy", graph)
        return Graph(executable, self._library.cuGraphExecDestroy)

    def replay(self, graph: Graph) -> None:
        self._call("cuGraphLaunch", graph.handle, self._stream)

    def raise_errors(self) -> None:
        """MLX can miss a kernel's fault: its wait returns as usual, and reading a small result makes no CUDA call."""
        self._call("cuStreamQuery", self._stream, allowed=NOT_READY)

    def pinned(self, size: int) -> NDArray[np.uint8]:
        """Host memory that kernels can write, at the same address. It is never freed."""
        memory = self._make("cuMemAllocHost_v2", c_size_t(size))
        return np.ctypeslib.as_array((c_ubyte * size).from_address(memory.value or 0))

    @contextmanager
    def staging(self, size: int) -> Iterator[tuple[memoryview, Callable[[int, int], None]]]:
        """Pinned memory, and a function that copies its first bytes to an address and waits. For any thread."""
        self._call("cuCtxSetCurrent", self._context)
        memory = self._make("cuMemAllocHost_v2", c_size_t(size))
        try:
            yield (
                memoryview((c_ubyte * size).from_address(memory.value or 0)),
                lambda address, count: self._call("cuMemcpyHtoD_v2", c_uint64(address), memory, c_size_t(count)),
            )
        finally:
            self._call("cuMemFreeHost", memory)

    @cached_property
    def _blas(self) -> Blas:
        return Blas(self._stream)

    def _function(self, launch: Launch) -> c_void_p:
        if (kernel := launch.kernel) not in self._functions:
            module = self._make("cuModuleLoadData", kernel.cubin.result())
            function = self._make("cuModuleGetFunction", module, kernel.name.encode())
            self._call("cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_SIZE_BYTES, launch.shared_bytes)
            self._functions[kernel] = function
        return self._functions[kernel]

    def _make(self, name: str, *arguments: Any) -> c_void_p:
        handle = c_void_p()
        self._call(name, byref(handle), *arguments)
        return handle

    def _call(self, name: str, *arguments: Any, allowed: int = 0) -> None:
        if (code := getattr(self._library, name)(*arguments)) not in (0, allowed):
            text = ctypes.c_char_p(b"unknown error")
            self._library.cuGetErrorString(code, byref(text))
            # As MLX raises for a device's errors.
            raise RuntimeError(f"{name} failed: {(text.value or b'').decode()} ({code})")


def _parameters(launch: Launch, addresses: Sequence[int]) -> tuple[Any, Any]:
    """The values, eight bytes each, and a list of pointers to them. Keep the first for as long as the second."""
    count = len(addresses) + len(launch.numbers)
    values = (c_uint64 * count)(*addresses, *launch.numbers)
    first = ctypes.addressof(values)
    return values, (c_void_p * count)(*range(first, first + 8 * count, 8))
