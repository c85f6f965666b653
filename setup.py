"""Builds the CPU kernels on Linux, once for each instruction set. Everything else is in pyproject.toml."""

import platform
import sys
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("src/lungfish/engine/backends/cpu/kernels")
FLAGS = ["-std=gnu11", "-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden", "-pthread"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
INSTRUCTION_SETS = {"baseline": []} | {
    "x86_64": {
        "avx2": AVX2,
        "avxvnni": [*AVX2, "-mavxvnni"],
        "avx512": AVX512,
        "avx512vnni": [*AVX512, "-mavx512vnni"],
    },
    "aarch64": {"dotprod": ["-march=armv8.2-a+dotprod"]},
}.get(platform.machine(), {})


def kernels(name: str, flags: list[str]) -> Extension:
    """A plain shared library for ctypes. It is optional, so that a machine without a compiler can still install."""
    return Extension(
        f"lungfish.engine.backends.cpu._{name}",
        sources=sorted(map(str, SOURCES.glob("*.c"))),
        depends=sorted(map(str, SOURCES.glob("*.h"))),
        extra_compile_args=[*FLAGS, *flags],
        extra_link_args=["-pthread", "-Wl,-Bsymbolic"],
        libraries=["m"],
        optional=True,
        py_limited_api=True,
    )


if sys.platform == "linux":
    setup(
        ext_modules=[kernels(name, flags) for name, flags in INSTRUCTION_SETS.items()],
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
else:
    setup()
