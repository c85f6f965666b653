"""Compiles the files in kernels/ with NVRTC, in parallel, and keeps the results on disk.

`mx.fast.cuda_kernel` would compile them too, but anew in every process, which a restarted runner cannot afford.
"""

import ctypes
import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import xxhash

from lungfish.engine.errors import UnsupportedError

SOURCES = Path(__file__).parent / "kernels"
OLDEST_ARCHITECTURE = 80  # Ampere brought bfloat16 matrix instructions.
DIGEST_BYTES = 8

Macro = float | str


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    cubin: Future[bytes]  # Its result raises UnsupportedError if the kernel did not compile.


class Compiler:
    def __init__(self, folder: Path, architecture: int) -> None:
        if architecture < OLDEST_ARCHITECTURE:
            raise UnsupportedError(f"compute capability {architecture / 10} is older than {OLDEST_ARCHITECTURE / 10}")
        self._folder = folder
        self._architecture = architecture
        self._kernels: dict[tuple[object, ...], Kernel] = {}
        self._pool = ThreadPoolExecutor(os.cpu_count())

    def kernel(self, stem: str, **macros: Macro) -> Kernel:
        """kernels/`stem`.cu with these macros defined: from memory, from disk, or compiled in the background."""
        if (key := (stem, *macros.items())) not in self._kernels:
            values = {name: int(value) if isinstance(value, bool) else value for name, value in macros.items()}
            source = "".join(f"#define {name} {value}\n" for name, value in values.items()) + _sources()[f"{stem}.cu"]
            name = f"{stem}_sm{self._architecture}_{xxhash.xxh3_64_hexdigest(repr((source, _headers())).encode())}"
            self._kernels[key] = Kernel(name, self._pool.submit(self._obtain, name, source))
        return self._kernels[key]

    def wait(self) -> None:
        """Returns once every kernel that has been asked for is compiled."""
        for kernel in self._kernels.values():
            kernel.cubin.result()

    def compile(self, source: str) -> bytes:
        nvrtc, program, headers = _nvrtc(), ctypes.c_void_p(), _headers()

        def fetch(what: str) -> bytes:
            size = ctypes.c_size_t()
            getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
            buffer = ctypes.create_string_buffer(size.value)
            getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
            return buffer.raw

        options = [f"--gpu-architecture=sm_{self._architecture}", "--std=c++17", "--device-as-default-execution-space"]
        texts, names = _strings(list(headers.values())), _strings(list(headers))
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", len(headers), texts, names)
        try:
            if nvrtc.nvrtcCompileProgram(program, len(options), _strings(options)):
                raise UnsupportedError(f"a kernel did not compile: {fetch('ProgramLog').decode(errors='replace')}")
            return fetch("CUBIN")
        finally:
            nvrtc.nvrtcDestroyProgram(ctypes.byref(program))

    def _obtain(self, name: str, source: str) -> bytes:
        path = self._folder / f"{name}.cubin"
        if (cubin := _read(path)) is None:
            cubin = self.compile(f"#define KERNEL {name}\n{source}")
            _write(path, cubin)
        return cubin


@cache
def _sources() -> dict[str, str]:
    return {file.name: file.read_text() for file in sorted(SOURCES.glob("[a-z]*.cu*"))}


def _headers() -> dict[str, str]:
    return {name: text for name, text in _sources().items() if name.endswith(".cuh")}


def _strings(texts: list[str]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def _read(path: Path) -> bytes | None:
    with suppress(OSError):
        stored = path.read_bytes()
        cubin, digest = stored[:-DIGEST_BYTES], stored[-DIGEST_BYTES:]
        if xxhash.xxh3_64_digest(cubin) == digest:
            return cubin
    return None


def _write(path: Path, cubin: bytes) -> None:
    # A home that cannot be written costs the next start a compilation, and nothing else.
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_bytes(cubin + xxhash.xxh3_64_digest(cubin))
        draft.replace(path)


def nvidia_library(name: str) -> ctypes.CDLL:
    """One that MLX's CUDA build has loaded already, so that its name is enough to find it."""
    for version in (13, 12):
        with suppress(OSError):
            return ctypes.CDLL(f"lib{name}.so.{version}")
    raise UnsupportedError(f"lib{name} was not found")


@cache
def _nvrtc() -> ctypes.CDLL:
    return nvidia_library("nvrtc")
