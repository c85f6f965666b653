"""The device that runners compute on, found without importing MLX."""

import os
import platform
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Literal

DeviceKind = Literal["metal", "cuda", "cpu"]

_MIB = 2**20


def device_kind() -> DeviceKind:
    """By the build of MLX that is installed."""
    if sys.platform == "darwin":
        return "metal"
    # CUDA's build is installed over the CPU's, which may still be listed.
    cuda_builds = [build for major in (12, 13) for build in metadata.distributions(name=f"mlx-cuda-{major}")]
    return "cuda" if cuda_builds else "cpu"


def device_name() -> str:
    """The GPU or the processor, as its maker calls it."""
    name = ""
    match device_kind():
        case "cuda":
            name = _output_of("nvidia-smi", f"--id={first_gpu()}", "--query-gpu=name", "--format=csv,noheader")
        case "metal":
            name = _output_of("sysctl", "-n", "machdep.cpu.brand_string")
        case "cpu":
            with suppress(OSError):
                name = Path("/proc/cpuinfo").read_text().partition("model name\t:")[2].partition("\n")[0]
    return name.strip() or platform.machine()


def visible_gpus() -> list[str]:
    """The NVIDIA GPUs that runners may use, as CUDA_VISIBLE_DEVICES names them."""
    if device_kind() != "cuda":
        return []
    return _named_gpus() or list(map(str, _numbers_from("nvidia-smi", "--query-gpu=index", "--format=csv,noheader")))


def first_gpu() -> str:
    """The NVIDIA GPU that MLX takes in this process."""
    return next(iter(_named_gpus()), "0")


def gpu_memory() -> tuple[int, int] | None:
    """The total and the free bytes of `first_gpu`, if nvidia-smi knows them."""
    query = ("--query-gpu=memory.total,memory.free", "--format=csv,noheader")
    match _numbers_from("nvidia-smi", f"--id={first_gpu()}", *query):
        case [total, free]:
            return total * _MIB, free * _MIB
    return None


def _named_gpus() -> list[str]:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()


def _numbers_from(*command: str) -> list[int]:
    return [int(word) for word in _output_of(*command).split() if word.isdecimal()]


def _output_of(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
