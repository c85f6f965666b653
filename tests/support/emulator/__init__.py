"""Runs the CUDA kernels' own source on the CPU, so that their arithmetic and indexing are tested without a GPU.

It knows nothing of timing: races, the driver's calls and cuBLAS's are tested only on a GPU.
"""

import atexit
import ctypes
import os
import shutil
import subprocess
import tempfile
import threading
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path

import mlx.core as mx
import numpy as np
import xxhash

from lungfish.engine.backends.cpu.matrices import address
from lungfish.engine.backends.cuda.compiler import SOURCES, Compiler
from lungfish.engine.backends.cuda.launches import Product

HERE = Path(__file__).parent
COMPILER = ("c++", "-std=c++17", "-O1", "-w", "-fPIC", "-fno-gnu-unique", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing")
ENTRY = """
extern "C" int launch(const uint64_t* values, int count, const unsigned* shape) {
  return emulator::launch(KERNEL, values, count, shape);
}
"""


class HostCompiler(Compiler):
    """Its "cubin" is a shared library."""

    def __init__(self, folder, architecture=90):
        super().__init__(folder, architecture)
        self._lock = threading.Lock()

    def compile(self, source):
        with self._lock:
            includes = ["-include", self._header, "-I", HERE, "-I", SOURCES]
        with tempfile.NamedTemporaryFile() as library:
            command = [*COMPILER, "-shared", "-Wl,-Bsymbolic", *includes, "-x", "c++", "-", "-o", library.name]
            subprocess.run(command, input=(source + ENTRY).encode(), check=True)
            return Path(library.name).read_bytes()

    @cached_property
    def _header(self):
        """Precompiled, since it takes longer than most kernels."""
        folder = tempfile.mkdtemp()
        atexit.register(shutil.rmtree, folder)
        header = shutil.copy(HERE / "cuda.h", folder)
        subprocess.run([*COMPILER, "-x", "c++-header", header, "-o", f"{header}.gch"], check=True)
        return header


class EmulatedDriver:
    """A `Driver` whose device memory is the host's."""

    def __init__(self):
        digest = xxhash.xxh3_64_hexdigest(b"".join(file.read_bytes() for file in sorted(HERE.glob("*.*"))))
        self.compiler = HostCompiler(Path(tempfile.gettempdir(), f"lungfish-test-kernels-{os.getuid()}", digest))
        self._libraries = {}

    def as_op(self, launch, shape=(8,), dtype=mx.bfloat16):
        result = mx.full(shape, mx.nan).astype(dtype)
        self.run(launch, [0 if it is None else address(it) for it in (*launch.pointers[:-1], result)])
        return result

    def addresses(self, arrays):
        return [address(array) for array in arrays]

    def in_order(self):
        return nullcontext()

    def upload(self, to, data):
        ctypes.memmove(to, data, len(data))

    def run(self, work, addresses):
        if isinstance(work, Product):
            return _multiply(work, *addresses)
        if work.kernel not in self._libraries:
            with tempfile.NamedTemporaryFile(prefix=work.kernel.name) as file:
                Path(file.name).write_bytes(work.kernel.cubin.result())
                self._libraries[work.kernel] = ctypes.CDLL(file.name)
        values = [*addresses, *work.numbers]
        shape = (ctypes.c_uint * 5)(*work.blocks, work.threads, work.shared_bytes)
        failure = self._libraries[work.kernel].launch((ctypes.c_uint64 * len(values))(*values), len(values), shape)
        assert not failure, f"{work.kernel.name}: {'wrong parameters' if failure == 1 else 'a deadlock'}"
        return None

    def record(self, launches):
        return list(launches)

    def replay(self, graph):
        for launch, addresses in graph:
            self.run(launch, addresses)

    def pinned(self, size):
        return np.zeros(size, np.uint8)

    @contextmanager
    def staging(self, size):
        memory = bytearray(size)
        yield memoryview(memory), lambda to, count: ctypes.memmove(to, address(memory), count)


def _multiply(product, weights, x, bias, _workspace, out):
    def view(start, rows, columns, stride):
        flat = np.ctypeslib.as_array((ctypes.c_uint16 * ((rows - 1) * stride + columns)).from_address(start))
        return np.lib.stride_tricks.as_strided(flat, (rows, columns), (2 * stride, 2))

    def floats(*where):
        return mx.array(np.array(view(*where))).view(mx.bfloat16).astype(mx.float32)

    results = out, product.tokens, product.rows, product.stride
    y = (
        floats(x, product.tokens, product.depth, product.depth)
        @ floats(weights, product.rows, product.depth, product.depth).T
    )
    y = y + (floats(bias, 1, product.rows, 0) if bias else 0) + (floats(*results) if product.adds else 0)
    view(*results)[:] = np.array(y.astype(mx.bfloat16).view(mx.uint16))
