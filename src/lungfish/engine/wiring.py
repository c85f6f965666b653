"""Whether Metal's buffers are wired, which keeps macOS from compressing or swapping them.

Wiring has caused kernel panics, so it takes a sign from the user. But unwired weights that nearly fill the working set
can decode many times slower.
"""

import platform

import mlx.core as mx
import structlog

from lungfish import macos
from lungfish.memory.working_set import least_default
from lungfish.sizes import format_size

log = structlog.get_logger()

_NEARLY_FULL = 0.8  # Of the working set.
_FIRST_MACOS = 15  # Before it, MLX takes the limit and wires nothing.


def wire(asked: bool | None, device: str, weights: int, limit: int) -> None:
    """Wires up to `limit` if `asked`. By default, it does if the user has raised the system's limit."""
    if device != "metal":
        if asked:
            log.warning(f"--wire is for Metal, and does nothing on {device}")
        return
    info = mx.device_info()
    working_set = int(info["max_recommended_working_set_size"])
    wanted = macos.wired_limit() > least_default(int(info["memory_size"])) if asked is None else asked
    possible = int(platform.mac_ver()[0].partition(".")[0] or 0) >= _FIRST_MACOS
    if wanted and possible:
        mx.set_wired_limit(limit)
        log.info("memory is wired", limit=format_size(limit))
        return
    if asked:
        log.warning(f"--wire needs macOS {_FIRST_MACOS} or newer, so memory stays unwired")
    if weights > _NEARLY_FULL * working_set:
        steps = "try --wire, which has caused kernel panics on some Macs, or choose" if possible else "choose"
        log.warning(
            f"The weights take {format_size(weights)} of the GPU's working set of {format_size(working_set)} and are "
            f"not wired, so macOS may page them out. If replies are slow, {steps} a smaller --model."
        )
