"""How much memory runners may use: a limit that never moves, and what the system can give right now."""

import os
import platform
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil

from lungfish.errors import StartupError, TooEarlyError
from lungfish.memory.container import container_pools
from lungfish.memory.pool import Pool
from lungfish.sizes import format_size

_MIB = 2**20
_GIB = 2**30


@dataclass(frozen=True)
class Ceiling:
    limit: int  # The most that all runners on the device may ever hold.
    source: str  # What sets the limit, in words.
    spare: int  # What the device can give now. Negative when other programs have eaten into the floor.

    def now(self, resident: int = 0) -> int:
        """The ceiling at this moment, for runners that hold `resident` already."""
        return max(0, min(self.limit, resident + self.spare))


def floor(total: int) -> int:
    """What is left free for everything else."""
    return min(total // 10, 5 * _GIB)


def buffer_pool(device: str, limit: int) -> int:
    """The free buffers that MLX may keep between steps. A GPU pays far more than a CPU to get one back."""
    return min(limit // 128, 8 * _MIB) if device == "cpu" else min(limit // 256, 512 * _MIB)


def interpreter_growth(device: str) -> int:
    """Room for what Python and its libraries take on once requests arrive. It counts only on CPU."""
    return 12 * _MIB if device == "cpu" else 0


def host_pools() -> list[Pool]:
    memory = psutil.virtual_memory()
    return [Pool("this machine's memory", memory.total, memory.available), *container_pools(Path("/"), memory.total)]


def ceiling_of(pools: list[Pool], budget: int | None, working_set: int | None = None) -> Ceiling:
    """Memory comes out of all `pools` at once. What other programs hold for the moment moves only `spare`."""
    limits = [(pool.total - floor(pool.total), pool.name) for pool in pools]
    if working_set is not None:
        limits.append((working_set, "the GPU's working set"))
    if budget is not None:
        limits.append((budget, "--memory-budget"))
    return Ceiling(*min(limits), spare=min(pool.available - floor(pool.total) for pool in pools))


def require_room(model: str, weights: int, resident: int, ceiling: Ceiling) -> None:
    """Refuses weights that cannot fit beside the `resident` bytes of a runner that has yet to load them."""
    if resident + weights <= ceiling.now(resident):
        return
    needs = f"The weights of {model} need {format_size(weights)}"
    if resident:
        needs += f" beside the runner's own {format_size(resident)}"
    if resident + weights > ceiling.limit:
        step = "Raise --memory-budget, or choose" if ceiling.source == "--memory-budget" else "Choose"
        raise StartupError(
            f"{needs}, and {ceiling.source} allows {format_size(ceiling.limit)}. {step} a smaller or quantised --model."
        )
    raise TooEarlyError(
        f"{needs}, and only {format_size(max(0, ceiling.spare))} of memory is free to use. "
        "Close other programs, or choose a smaller or quantised --model."
    )


def machine_ceiling(budget: int | None = None) -> Ceiling:
    """The ceiling that a runner would find on this machine, without the seconds that importing MLX takes."""
    if gpu := _nvidia_pool():
        return ceiling_of([gpu], budget)
    pools = host_pools()
    return ceiling_of(pools, budget, _metal_working_set(pools[0].total) if _apple_silicon() else None)


def machine_device() -> str:
    """The kind of device that a runner would use here: `metal`, `cuda` or `cpu`."""
    if _apple_silicon():
        return "metal"
    return "cuda" if _nvidia_pool() else "cpu"


def first_gpu() -> str:
    """The NVIDIA GPU that MLX takes in this process, as CUDA_VISIBLE_DEVICES names it."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]


def _apple_silicon() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def _metal_working_set(total: int) -> int:
    """Metal's recommendation can be asked only of Metal. This is the usual answer, unless the user has set it."""
    wired = _numbers("sysctl", "-n", "iogpu.wired_limit_mb")
    if wired and wired[0] > 0:
        return wired[0] * _MIB
    return total * 3 // 4 if total > 32 * _GIB else total * 2 // 3


def _nvidia_pool() -> Pool | None:
    if not any(next(iter(metadata.distributions(name=f"mlx-cuda-{major}")), None) for major in (12, 13)):
        return None
    first = first_gpu()
    match _numbers("nvidia-smi", f"--id={first}", "--query-gpu=memory.total,memory.free", "--format=csv,noheader"):
        case [total, free]:
            return Pool("the GPU's memory", total * _MIB, free * _MIB)
    return None


def _numbers(*command: str) -> list[int]:
    try:
        output = subprocess.run(command, capture_output=True, text=True, timeout=5, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [int(word) for word in output.split() if word.isdecimal()]
