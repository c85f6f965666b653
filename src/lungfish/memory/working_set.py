"""The memory that Metal lets the GPU use, for a process that has not imported MLX."""

import platform
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from lungfish import macos

_ASK = "import mlx.core as mx; print(mx.device_info()['max_recommended_working_set_size'])"
_PATIENCE = 60.0


def working_set(total: int, home: Path | None) -> int:
    """Asks MLX in a process of its own. The answer is kept in `home` until the RAM, macOS or its limit changes."""
    conditions = f"{total} {platform.release()} {macos.wired_limit()}"
    file = home and home / "working-set"
    if file:
        with suppress(OSError, ValueError):
            stored, size = file.read_text().splitlines()
            if stored == conditions and 0 < int(size) <= total:
                return int(size)
    try:
        answer = int(subprocess.check_output(_command(), stderr=subprocess.DEVNULL, timeout=_PATIENCE))
    except (OSError, ValueError, subprocess.SubprocessError):
        return macos.wired_limit() or least_default(total)  # A runner will say what is wrong with MLX.
    if file:
        with suppress(OSError):
            file.write_text(f"{conditions}\n{answer}\n")
    return answer


def least_default(total: int) -> int:
    """macOS allows this or more, by its release and the RAM."""
    return total * 2 // 3


def _command() -> list[str]:
    return [sys.executable, "-P", "-c", _ASK]
