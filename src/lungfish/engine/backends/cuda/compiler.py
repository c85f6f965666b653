"""Compiles the files in kernels/ with NVRTC.

`mx.fast.cuda_kernel` would compile them too, but anew in every process, which a restarted runner cannot afford. Nor
does it take plain numbers as arguments, and an array of lengths made on the host costs a page fault on the GPU.
"""

import ctypes
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

import mlx.core as mx
import xxhash

SOURCES = Path(__file__).parent / "kernels"
OLDEST_ARCHITECTURE = 80  # Ampere brought bfloat16 matrix instructions.
DIGEST_BYTES = 8


class UnsupportedError(Exception):
    """The kernels cannot serve this model or this GPU."""


@dataclass(frozen=True, slots=True)
class Kernel:
    name: str
    cubin: bytes


@dataclass(frozen=True, slots=True)
class Launch:
    """A kernel's parameters are `inputs`, then its result, then `numbers`."""

    kernel: Kernel
    inputs: Sequence[mx.array]
    numbers: Sequence[int]
    blocks: tuple[int, int, int]
    threads: int
    shared_bytes: int = 0  # The same in every launch of a kernel, since its limit is set at the first.

    def run(self, shape: tuple[int, ...] = (8,), dtype: mx.Dtype = mx.bfloat16) -> mx.array:
        """As a lazy MLX op. A kernel that works in place has a result too, by which it is evaluated."""
        return mx.fast.precompiled_cuda_kernel(
            name=self.kernel.name,
            compiled_source=self.kernel.cubin,
            inputs=self.inputs,
            output_shapes=[shape],
            output_dtypes=[dtype],
            scalars=self.numbers,
            grid=(self.blocks[0] * self.threads, self.blocks[1], self.blocks[2]),
            threadgroup=(self.threads, 1, 1),
            shared_memory=self.shared_bytes,
        )[0]


class Compiler:
    def __init__(self, folder: Path, architecture: int) -> None:
        if architecture < OLDEST_ARCHITECTURE:
            raise UnsupportedError(f"compute capability {architecture / 10} is older than {OLDEST_ARCHITECTURE / 10}")
        self._folder = folder
        self._architecture = architecture
        self._kernels: dict[str, Kernel] = {}

    @classmethod
    def for_this_gpu(cls, folder: Path) -> Self:
        info = mx.device_info()
        return cls(folder, 10 * int(info["compute_capability_major"]) + int(info["compute_capability_minor"]))

    def kernel(self, stem: str, macros: Mapping[str, float | str]) -> Kernel:
        """kernels/`stem`.cu with these macros defined: from memory, from disk, or compiled now."""
        definitions = "".join(f"#define {name} {value}\n" for name, value in macros.items())
        source = definitions + _source(stem)
        name = f"{stem}_sm{self._architecture}_{xxhash.xxh3_64_hexdigest(source.encode())}"
        if name not in self._kernels:
            path = self._folder / f"{name}.cubin"
            if (cubin := _read(path)) is None:
                cubin = _compile(f"#define KERNEL {name}\n{source}", self._architecture)
                _write(path, cubin)
            self._kernels[name] = Kernel(name, cubin)
        return self._kernels[name]


@cache
def _source(stem: str) -> str:
    return "".join((SOURCES / f"{part}.cu").read_text() for part in ("prelude", stem))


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


@cache
def _nvrtc() -> ctypes.CDLL:
    """MLX's CUDA build has loaded it already, so its name is enough to find it."""
    for version in (13, 12):
        with suppress(OSError):
            return ctypes.CDLL(f"libnvrtc.so.{version}")
    raise UnsupportedError("NVRTC was not found")


def _compile(source: str, architecture: int) -> bytes:
    nvrtc, program = _nvrtc(), ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    options = [f"--gpu-architecture=sm_{architecture}".encode(), b"--std=c++17", b"--device-as-default-execution-space"]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
            raise UnsupportedError(f"a kernel did not compile: {fetch('ProgramLog').decode(errors='replace')}")
        return fetch("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
