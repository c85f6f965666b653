"""NVIDIA GPUs. The host spends longer on an MLX op than the GPU does, so the work here is to issue few of them."""

from __future__ import annotations

import ctypes
import os
from importlib import metadata
from typing import TYPE_CHECKING

import structlog

from lungfish.engine.backends.base import Backend, Forward
from lungfish.errors import StartupError
from lungfish.settings import Settings

if TYPE_CHECKING:
    from mlx import nn

log = structlog.get_logger()


class CudaBackend(Backend):
    compute_path = "cuda"
    pipelined = True

    def __init__(self, settings: Settings) -> None:
        self.device = "cuda:" + (os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0] or "0")
        _require_gpu()
        self._kernel_folder = settings.home / "kernels"
        # MLX names its compiled kernels without its version, and by default keeps them only until a reboot.
        os.environ.setdefault("MLX_PTX_CACHE_DIR", str(self._kernel_folder / f"mlx-{metadata.version('mlx')}"))
        # MLX raises an error, on the view that shapes should be few, once these caches have missed often enough.
        os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")

    def tune(self, model: nn.Module, room_bytes: int) -> None:
        import mlx.core as mx

        from lungfish.engine.backends.cuda import quantised_kv

        if not mx.cuda.is_available():
            raise StartupError(
                "MLX's CPU build has replaced its CUDA build, as an upgrade can do. To use the GPU again, run: "
                f"pip install --force-reinstall --no-deps mlx-cuda-13=={metadata.version('mlx')}"
            )
        quantised_kv.install()

    def fast_forward(self, model: nn.Module) -> Forward | None:
        from lungfish.engine.backends.cuda.compiler import Compiler, UnsupportedError
        from lungfish.engine.backends.cuda.dense import DenseForward

        try:
            return DenseForward(model, Compiler.for_this_gpu(self._kernel_folder / "lungfish"))
        except UnsupportedError as reason:
            log.info("fused kernels not used", reason=str(reason))
            return None


def _require_gpu() -> None:
    """Without one, importing MLX's CUDA build fails in words that name neither cause nor cure."""
    try:
        found = ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        found = False
    if not found:
        raise StartupError(
            "MLX's CUDA build is installed, but no NVIDIA driver and GPU answer. See what nvidia-smi says, or go back "
            "to the CPU: pip uninstall mlx-cuda-13 && pip install --force-reinstall --no-deps "
            f"mlx-cpu=={metadata.version('mlx')}"
        )
