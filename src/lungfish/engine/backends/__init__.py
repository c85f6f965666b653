"""Picks the device's back end. Nothing here imports MLX."""

from lungfish.device import device_kind
from lungfish.engine.backends import cpu
from lungfish.engine.backends.base import Backend
from lungfish.engine.backends.metal import MetalBackend
from lungfish.settings import Settings

__all__ = ["Backend", "fast_path_shortfall", "select_backend"]


def select_backend(settings: Settings) -> Backend:
    """Prepares this process for its device. Call it before anything imports MLX."""
    match device_kind():
        case "metal":
            return MetalBackend()
        case "cuda":
            from lungfish.engine.backends.cuda import CudaBackend

            return CudaBackend(settings)
        case "cpu":
            return cpu.CpuBackend(settings)


def fast_path_shortfall() -> str | None:
    """What speed this installation lacks and how to get it, if any."""
    return cpu.shortfall() if device_kind() == "cpu" else None
