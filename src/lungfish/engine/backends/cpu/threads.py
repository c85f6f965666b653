"""How many threads a runner computes with."""

import math
import os
from pathlib import Path

import psutil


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
