"""Loads the build of kernels/ that suits this processor, and mirrors kernels.h."""

import ctypes
import math
import os
import sys
from ctypes import POINTER, Structure, c_float, c_int, c_int32, c_int64, c_void_p
from dataclasses import dataclass
from enum import IntEnum, auto
from pathlib import Path

import psutil
import xxhash

COLUMN_STEP = 16
MAX_COLUMNS = 65536
LARGEST_HEAD = 1024  # A few blocks of heads are held on the stack.

_AVX2 = {"avx2", "fma", "f16c"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
_NEEDS: dict[str, set[str]] = {
    "avx512vnni": _AVX512 | {"avx512_vnni"},
    "avx512": _AVX512,
    "avxvnni": _AVX2 | {"avx_vnni"},
    "avx2": _AVX2,
    "dotprod": {"asimddp"},
    "baseline": set(),
}


class Format(IntEnum):
    FLOAT32 = 0
    BFLOAT16 = auto()
    FLOAT16 = auto()
    AFFINE2 = auto()
    AFFINE3 = auto()
    AFFINE4 = auto()
    AFFINE5 = auto()
    AFFINE6 = auto()
    AFFINE8 = auto()
    MXFP4 = auto()


# Products with these weights round their inputs to 8 bits, in blocks that share a scale.
INTEGER_FORMATS = (Format.AFFINE4, Format.AFFINE8, Format.MXFP4)
INPUT_BLOCK = 32


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = (
        *fields(c_void_p, "weights scales minima bias"),
        *fields(c_int32, "format rows columns group_size scale_format"),
    )


class AttentionState(Structure):
    _fields_ = (
        *fields(c_void_p, "keys values"),
        *fields(c_int64, "past capacity"),
        *fields(c_int32, "first length"),
        *fields(c_void_p, "key_scales key_minima value_scales value_minima"),
        *fields(c_int64, "start"),
        *fields(c_int32, "mutual"),
    )


class Heads(Structure):
    _fields_ = (
        *fields(c_int32, "query kv size"),
        *fields(c_float, "scale"),
        *fields(c_int32, "format group_size window rotated"),
        *fields(c_void_p, "sinks"),
    )


class Strided(Structure):
    _fields_ = fields(c_void_p, "start") + fields(c_int64, "sequence head token")


class EncoderAttention(Structure):
    _fields_ = (
        *fields(Strided, "queries keys values mask"),
        *fields(Heads, "heads"),
        *fields(c_int32, "sequences query_count key_count"),
    )


class Rowwise(Structure):
    _fields_ = (
        *fields(c_void_p, "input output"),
        *fields(c_int32, "rows size"),
        *fields(c_void_p, "weights bias"),
        *fields(c_float, "epsilon"),
    )


class Rotation(Structure):
    _fields_ = fields(c_void_p, "heads cosines sines") + fields(c_int32, "tokens stride count pairs")


class Recurrence(Structure):
    _fields_ = (
        *fields(c_void_p, "queries keys values decays strengths"),
        *fields(c_int32, "key_heads value_heads key_size value_size corrects"),
    )


class RecurrentState(Structure):
    _fields_ = fields(c_void_p, "before after") + fields(c_int32, "first length")


@dataclass(frozen=True)
class Kernels:
    instruction_set: str
    library: ctypes.CDLL
    digest: str  # Of its file, which in a checkout may be older than the sources.


def usable_builds() -> dict[str, Path]:
    """The installed builds that this processor can run, the fastest first."""
    paths = {name: Path(__file__).with_name(f"_{name}.abi3.so") for name in _NEEDS}
    features = _processor_features()
    return {name: path for name, path in paths.items() if path.exists() and _NEEDS[name] <= features}


def load(instruction_set: str, threads: int) -> Kernels:
    """Loads a build. Before MLX is imported, this also takes over MLX's float32 matrix products."""
    # OpenBLAS's idle threads spin for 2**N cycles, by default a tenth of a second that the other actors need.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", str(threads))
    import scipy_openblas32

    blas = scipy_openblas32.dll
    scope = ctypes.RTLD_LOCAL if "mlx.core" in sys.modules else ctypes.RTLD_GLOBAL
    file = usable_builds()[instruction_set]
    library = ctypes.CDLL(str(file), scope)
    library.lf_matmul.argtypes = (POINTER(Matrix), c_void_p, c_int, c_void_p)
    library.lf_unpack_rows.argtypes = (POINTER(Matrix), c_void_p, c_int, c_void_p)
    library.lf_attend.argtypes = (Heads, POINTER(AttentionState), c_int, c_void_p, c_void_p)
    library.lf_encoder_matmul.argtypes = (POINTER(Matrix), c_void_p, c_int, c_void_p, c_void_p)
    library.lf_rotate.argtypes = (POINTER(Rotation),)
    library.lf_encoder_attend.argtypes = (POINTER(EncoderAttention), c_void_p)
    for function in (library.lf_layer_norm, library.lf_rms_norm, library.lf_gelu, library.lf_gelu_tanh):
        function.argtypes = (POINTER(Rowwise),)
    library.lf_recur.argtypes = (POINTER(Recurrence), POINTER(RecurrentState), c_int, c_void_p)
    library.lf_run.argtypes = (c_void_p, c_int, c_void_p)
    library.lf_use_blas(blas.scipy_cblas_sgemm, blas.scipy_cblas_sgemv)
    library.lf_start_threads(threads)
    return Kernels(instruction_set, library, xxhash.xxh3_64_hexdigest(file.read_bytes()))


def thread_count(runners: int) -> int:
    for variable in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
        if (asked := os.environ.get(variable, "")).isdecimal() and int(asked) > 0:
            return int(asked)
    # A core's second hardware thread adds neither arithmetic units nor memory bandwidth.
    limits = (psutil.cpu_count(logical=False), len(psutil.Process().cpu_affinity()), _container_quota())
    return max(1, min(limit for limit in limits if limit) // runners)


def _container_quota() -> int | None:
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    except (OSError, ValueError):  # No such file, or "max".
        return None


def _processor_features() -> set[str]:
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return next((set(line.split()) for line in lines if line.startswith(("flags", "Features"))), set())
    except OSError:
        return set()
