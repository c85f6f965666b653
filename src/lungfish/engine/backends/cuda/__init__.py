"""NVIDIA GPUs. The host spends longer on an MLX op than the GPU does, so the work here is to issue few of them."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from importlib import metadata
from typing import TYPE_CHECKING

from lungfish.device import first_gpu
from lungfish.engine.backends.base import Backend
from lungfish.engine.errors import UnsupportedError
from lungfish.errors import StartupError
from lungfish.messages.job import Sampling
from lungfish.settings import Settings

if TYPE_CHECKING:
    import mlx.core as mx
    import numpy as np
    from mlx import nn
    from numpy.typing import NDArray

    from lungfish.engine.architecture.layers import Decoder
    from lungfish.engine.arrays import Fetch
    from lungfish.engine.backends.cuda.driver import Driver
    from lungfish.engine.forward.tuned import Program
    from lungfish.engine.patches import TensorSource


class CudaBackend(Backend):
    compute_path = "cuda"
    pipelined = True

    def __init__(self, settings: Settings) -> None:
        self.device = f"cuda:{first_gpu()}"
        _require_gpu()
        kernel_folder = settings.home / "kernels"
        # MLX names its compiled kernels without its version, and by default keeps them only until a reboot.
        os.environ.setdefault("MLX_PTX_CACHE_DIR", str(kernel_folder / f"mlx-{metadata.version('mlx')}"))
        # MLX expects few shapes, and by default raises an error once its caches have missed often enough.
        os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")

        # From here on MLX may be imported.
        import mlx.core as mx

        from lungfish.engine.backends.cuda.driver import Driver
        from lungfish.engine.backends.cuda.sampler import Sampler
        from lungfish.engine.backends.cuda.transfer import Fetcher, Masker

        if not mx.cuda.is_available():
            raise StartupError(
                "MLX's CPU build has replaced its CUDA build, as an upgrade can do. To use the GPU again, run: "
                f"pip install --force-reinstall --no-deps mlx-cuda-13=={metadata.version('mlx')}"
            )
        self._driver: Driver | None = None
        if not settings.kernels:
            self.mlx_ops, self.compute_path = True, "cuda, MLX's own ops"
            return
        try:
            driver = Driver(kernel_folder / "lungfish")
            self._sampler, self._masker, self._fetcher = Sampler(driver), Masker(driver), Fetcher(driver)
            driver.compiler.wait()
            self._driver = driver
        except UnsupportedError as reason:
            self._shortfall = str(reason)

    def conditions(self) -> str:
        import mlx.core as mx

        return f"{self.compute_path} on {mx.device_info()['device_name']}"

    def read_weights(self, model: nn.Module, stored: Sequence[TensorSource]) -> None:
        from lungfish.engine.backends.cuda import weights

        if self._driver:
            weights.read_weights(model, stored, self._driver)
        super().read_weights(model, stored)

    def tune(self, model: nn.Module, room_bytes: int) -> None:
        from lungfish.engine.backends.cuda import generic

        generic.install(model)

    def program(self, decoder: Decoder) -> Program:
        from lungfish.engine.backends.cuda.program import CudaProgram

        if not self._driver:
            raise UnsupportedError(self._shortfall)
        return CudaProgram(decoder, self._driver)

    def sample(self, logits: mx.array, samplings: Sequence[Sampling], positions: Sequence[int]) -> mx.array:
        return (self._sampler if self._driver else super().sample)(logits, samplings, positions)

    def mask(self, logits: mx.array, bits: NDArray[np.uint8]) -> mx.array:
        return (self._masker if self._driver else super().mask)(logits, bits)

    def fetch(self, tokens: mx.array) -> Fetch:
        return (self._fetcher if self._driver else super().fetch)(tokens)

    def checking(self) -> AbstractContextManager[object]:
        from lungfish.engine.backends.cuda import generic

        return generic.without_compiling()

    def raise_errors(self) -> None:
        if self._driver:
            self._driver.raise_errors()


def _require_gpu() -> None:
    """Without one, importing MLX's CUDA build fails with an error that does not say why."""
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
