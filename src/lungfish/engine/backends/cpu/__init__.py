"""Linux without a GPU, where MLX as it comes uses one core and the reference BLAS."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING

import structlog

from lungfish.engine.backends.base import Backend
from lungfish.engine.backends.cpu import native
from lungfish.engine.errors import UnsupportedError
from lungfish.errors import StartupError
from lungfish.messages.job import Sampling
from lungfish.settings import Settings
from lungfish.sizes import format_size

if TYPE_CHECKING:
    import mlx.core as mx
    from mlx import nn

    from lungfish.engine.architecture.layers import Decoder
    from lungfish.engine.backends.cpu.encoders import Encoders
    from lungfish.engine.forward.tuned import Program

log = structlog.get_logger()

_WIDENED = "float32, stock MLX"
_LOSS = "so models run over ten times slower"
_MAKE_ROOM = "Raise --memory-budget, or choose a smaller --model."
_REMEDY = (
    "Install a C compiler (on Debian or Ubuntu: apt install build-essential), "
    "then install Lungfish again with pip's --force-reinstall --no-deps --no-cache-dir."
)


def shortfall() -> str | None:
    if native.usable_builds():
        return None
    return f"The CPU kernels were not built at install, {_LOSS}. {_REMEDY}"


class CpuBackend(Backend):
    device = "cpu"
    compute_path = "stock MLX"
    report_seconds = 0.1  # A process that reads a report takes a core, and the model's other threads must wait.

    def __init__(self, settings: Settings) -> None:
        self._tuned = self._has_decoder = False
        self._kernels: native.Kernels | None = None
        self.mlx_ops = not settings.kernels
        self._shortfall = shortfall()
        if settings.kernels and not self._shortfall:
            try:
                self._kernels = native.load(next(iter(native.usable_builds())), native.thread_count(settings.replicas))
            except (ImportError, OSError, AttributeError) as error:
                self._shortfall = f"The CPU kernels did not load ({error}), {_LOSS}. {_REMEDY}"

    def conditions(self) -> str:
        return f"{self.compute_path}; {self._kernels.digest}" if self._kernels else self.compute_path

    def tune(self, model: nn.Module, room_bytes: int) -> None:
        from lungfish.engine.backends.cpu import mixing, tuning

        self._has_decoder = True
        if self.mlx_ops:
            if (growth := tuning.growth(model, native=False)) <= room_bytes:
                self._widen(model)  # The kernels compute in float32, and the prompt cache keeps precisions apart.
            else:
                log.warning(
                    f"Computing in float32 adds {format_size(growth)} to the weights and there is room for "
                    f"{format_size(room_bytes)}, so the prompt cache that the kernels wrote is not used. {_MAKE_ROOM}"
                )
        elif not self._kernels:
            log.warning(self._shortfall)
        elif (growth := tuning.growth(model)) > room_bytes:
            log.warning(
                f"Computing in float32 adds {format_size(growth)} to the weights and there is room for "
                f"{format_size(room_bytes)}, so this model runs over ten times slower. {_MAKE_ROOM}"
            )
        else:
            tuning.tune(model, self._kernels)
            mixing.install(model, self._kernels)
            self._tuned = True
            self.rounds_inputs |= tuning.rounds_inputs(model)
            self.compute_path = self._float32_path
        if not self._tuned and tuning.has_narrow_experts(model):
            if (growth := tuning.growth(model, native=False)) > room_bytes:
                raise StartupError(
                    f"MLX runs this model's experts on a CPU only in float32, which adds {format_size(growth)} to "
                    f"the weights, and there is room for {format_size(room_bytes)}. {_MAKE_ROOM}"
                )
            self._widen(model)

    def _widen(self, model: nn.Module) -> None:
        from lungfish.engine.backends.cpu import tuning

        tuning.widen(model, native=False)
        self.compute_path = _WIDENED

    def tune_encoder(self, model: nn.Module) -> None:
        self._encoders.tune(model)
        if not self._has_decoder:  # A tower leaves the path as its language model has it.
            self.compute_path = self._float32_path

    @property
    def _float32_path(self) -> str:
        return f"float32, native {self._kernels.instruction_set} kernels and OpenBLAS" if self._kernels else _WIDENED

    def encoding(self) -> AbstractContextManager[object]:
        return self._encoders.encoding()

    @cached_property
    def _encoders(self) -> Encoders:
        from lungfish.engine.backends.cpu.encoders import Encoders

        return Encoders(self._kernels)

    def program(self, decoder: Decoder) -> Program:
        if not (self._kernels and self._tuned):
            raise UnsupportedError("the CPU kernels are not in use")
        from lungfish.engine.backends.cpu.program import CpuProgram

        return CpuProgram(decoder, self._kernels)

    def sample(self, logits: mx.array, samplings: Sequence[Sampling], positions: Sequence[int]) -> mx.array:
        from lungfish.engine.sampling import sample_on_host

        return sample_on_host(logits, samplings, positions)
