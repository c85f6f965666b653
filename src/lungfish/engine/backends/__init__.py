"""Finds the device from what is installed. Nothing here imports MLX."""

import sys
from importlib import metadata

from lungfish.engine.backends import cpu
from lungfish.engine.backends.base import Backend, BackendName, Installation
from lungfish.engine.backends.metal import MetalBackend
from lungfish.settings import Settings

__all__ = ["Backend", "Installation", "inspect_installation", "select_backend"]


def select_backend(settings: Settings) -> Backend:
    """Prepares this process for its device. Call it before anything imports MLX."""
    match _installed_backend():
        case "metal":
            return MetalBackend()
        case "cuda":
            from lungfish.engine.backends.cuda import CudaBackend

            return CudaBackend(settings)
        case "cpu":
            return cpu.CpuBackend(settings)


def inspect_installation() -> Installation:
    backend = _installed_backend()
    return Installation(backend, cpu.shortfall() if backend == "cpu" else None)


def _installed_backend() -> BackendName:
    if sys.platform == "darwin":
        return "metal"
    # CUDA's build is installed over the CPU's, which may still be listed.
    return "cuda" if any(map(_is_installed, ("mlx-cuda-13", "mlx-cuda-12"))) else "cpu"


def _is_installed(distribution: str) -> bool:
    return any(True for _ in metadata.distributions(name=distribution))
