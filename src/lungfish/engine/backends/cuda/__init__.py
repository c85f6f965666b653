"""NVIDIA GPUs. The host spends longer on an MLX op than the GPU does, so the work here is to issue few of them."""

from __future__ import annotations

import os
from importlib import metadata
from typing import TYPE_CHECKING

import structlog

from lungfish.engine.backends.base import Backend, Forward
from lungfish.settings import Settings

if TYPE_CHECKING:
    from mlx import nn

log = structlog.get_logger()


class CudaBackend(Backend):
    device = "cuda:0"
    compute_path = "cuda"
    pipelined = True

    def __init__(self, settings: Settings) -> None:
        self._kernel_folder = settings.home / "kernels"
        # MLX names its compiled kernels without its version, and by default keeps them only until a reboot.
        os.environ.setdefault("MLX_PTX_CACHE_DIR", str(self._kernel_folder / f"mlx-{metadata.version('mlx')}"))
        # MLX raises an error, on the view that shapes should be few, once these caches have missed often enough.
        os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")

    def fast_forward(self, model: nn.Module) -> Forward | None:
        from lungfish.engine.backends.cuda.compiler import Compiler, UnsupportedError
        from lungfish.engine.backends.cuda.dense import DenseForward

        try:
            return DenseForward(model, Compiler.for_this_gpu(self._kernel_folder / "lungfish"))
        except UnsupportedError as reason:
            log.info("fused kernels not used", reason=str(reason))
            return None
