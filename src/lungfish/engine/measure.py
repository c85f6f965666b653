"""Measures a runner's memory, and limits what MLX keeps beyond the arrays in use."""

import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import psutil
import structlog

from lungfish import macos
from lungfish.device import device_kind
from lungfish.engine.arrays import on_cpu, require_memory
from lungfish.engine.run_ahead import held_by_mlx, limit_run_ahead
from lungfish.engine.state import State
from lungfish.engine.wiring import wire
from lungfish.errors import StartupError
from lungfish.memory import malloc
from lungfish.memory.ceiling import Ceiling, Claim, buffer_pool, ceiling_of, mac_ceiling, require_room
from lungfish.memory.pool import gpu_pool, host_pools
from lungfish.messages.control import Share
from lungfish.messages.footprint import Footprint
from lungfish.messages.runner import Reading
from lungfish.model_files import weights_size
from lungfish.settings import ModelSpec, Settings
from lungfish.sizes import format_size

log = structlog.get_logger()

_WAIT_INTERVAL = 0.5
_OVERHEAD_READINGS = 4
_OUT_OF_MEMORY = (
    "[malloc] unable to allocate",  # Metal and CUDA
    "[metal::malloc]",  # A buffer, or a number of them, past the device's limit
    "kiogpucommandbuffercallbackerroroutofmemory",
    "out of memory",  # cudaErrorMemoryAllocation
    "alloc_failed",  # cuBLAS
    "allocation_failed",  # cuDNN
    "bad_alloc",
)


def is_out_of_memory(error: BaseException) -> bool:
    """MLX raises a plain RuntimeError for nearly everything, so only the text tells."""
    if isinstance(error, RuntimeError):
        return any(sign in str(error).lower() for sign in _OUT_OF_MEMORY)
    return isinstance(error, MemoryError)


@dataclass
class Cost:
    peak: int = 0  # Bytes above the weights and all state. 0 if unknown, as when slack let it use more than it needs.
    recurrent: int = 0  # Of that, what recurrent layers added.
    layers: int = 0  # How many of mlx-lm's were run under the limit. A back end's own step runs none.


class Gauge:
    """On CPU it counts the whole process. On a GPU it counts MLX's buffers, in use or pooled."""

    def __init__(self, settings: Settings, share: Share | None = None) -> None:
        self.settings = settings
        self._share = share
        self.device = "cpu" if on_cpu() else device_kind()
        self._process = psutil.Process()
        self._claim: Claim | None = None
        self._half_slack = 0
        self._in_chunk = False
        self._planned_overhead = self._expected = 0
        # What the process holds outside MLX. The least of a few readings leaves out passing copies for the disk.
        self._overheads = deque([0], maxlen=_OVERHEAD_READINGS)
        self.limit = self.ceiling().limit
        self.pool = buffer_pool(self.device, self.limit)  # Free buffers that MLX may keep between steps.
        if self.device == "cpu":
            malloc.restrain()
        mx.set_cache_limit(self.pool)

    def ceiling(self, claim: Claim | None = None) -> Ceiling:
        budget = self.settings.memory_budget
        match self.device:
            case "cpu":
                return ceiling_of(host_pools(), budget)
            case "metal":
                working_set = int(mx.device_info()["max_recommended_working_set_size"])
                return mac_ceiling(macos.read_memory(), budget, working_set, self.resident(), claim)
            case "cuda":
                info = mx.device_info()
                return ceiling_of([gpu_pool(int(info["total_memory"]), int(info["free_memory"]))], budget)

    def resident(self) -> int:
        if self.device != "cpu":
            return held_by_mlx()
        malloc.trim()
        return self._process.memory_info().rss

    def reading(self) -> Reading:
        """Safe from any thread."""
        resident = self.resident()
        if not self._in_chunk:
            self._note_overhead(resident)
        unplanned = max(0, min(self._overheads) - self._planned_overhead)
        ceiling = self.ceiling()  # With no claim, since only the ledger knows the other runners' weights.
        return Reading(resident=resident, spare=ceiling.spare, assured=ceiling.assured, unplanned=unplanned)

    def plan_for(self, idle: int) -> None:
        """Readings will tell how far the process has grown past the `idle` size that the ledger holds for it."""
        self._planned_overhead = idle - self.pool - mx.get_active_memory()

    def expect(self, size: int) -> None:
        """The ledger now holds that much more for the process itself."""
        self._expected = size

    def _note_overhead(self, resident: int) -> None:
        if self.device == "cpu":
            self._overheads.append(resident - held_by_mlx() - self._expected)

    def room(self) -> int:
        """What this runner may still take while it starts."""
        return min(self._device_room(), self._share_left())

    def _device_room(self) -> int:
        resident = self.resident()
        return self.ceiling(self._claim).now(resident) - resident

    def _share_left(self) -> int:
        return self._share.size - self.resident() if self._share else sys.maxsize

    def make_room(self, spec: ModelSpec, wait: bool = False, part: float = 1) -> int:
        """Refuses weights that cannot fit, and returns what tuning may add to them.

        With `wait` it waits out a shortage that other programs cause, as a restarted runner should.
        One rank of a sharded model loads only its `part`.
        """
        weights = int(part * weights_size(spec.path, spec.adapter))
        room = self.make_more_room(spec.name, weights, wait)
        wire(self.settings.wire, self.device, weights, self.limit)
        return room

    def make_more_room(self, name: str, weights: int, wait: bool) -> int:
        """The same, for weights beside those that it has."""
        claimed = weights + (self._claim.weights if self._claim else 0)
        self._claim = Claim(claimed)
        if wait and self._device_room() < weights <= self.limit - self.resident():
            log.warning(f"waiting for {format_size(weights)} of memory to load the weights")
            while self._device_room() < weights <= self.limit - self.resident():
                time.sleep(_WAIT_INTERVAL)
        require_room(name, weights, self.resident(), self.ceiling(self._claim))
        self.require(weights, f"For its weights, {name}")
        self._claim = Claim(claimed, granted=True)
        # Requests keep the other half.
        return max(0, min((self._device_room() - weights) // 2, self._share_left() - weights))

    def budget(self, weights: int) -> int:
        """What the scheduler can plan with, at least, for a runner that holds those `weights` when idle."""
        ceiling = self.ceiling()
        reach = max(ceiling.now(self.resident()), min(ceiling.limit, ceiling.assured and ceiling.assured + weights))
        return min(reach, self._share.size) if self._share and self._share.flag else reach

    def require(self, size: int, what: str) -> None:
        """Refuses to go on starting if that much more would not fit, even with no other program in the way."""
        if size > min(self.limit - self.resident(), self._share_left()):
            raise self.shortage(f"{what} needs {format_size(size)}")

    def shortage(self, need: str) -> StartupError:
        """The error for a start that needs more than `room`."""
        left, flag = format_size(max(0, self.room())), self._share and self._share.flag
        whose = f" in each runner's share under {flag}" if flag else ""
        first = f"Lower {flag}, raise" if flag else "Raise"
        return StartupError(
            f"{need}, and {left} is left{whose}. {first} --memory-budget, close other programs, lower --kv-bits, or "
            "choose a smaller --model."
        )

    def allow(self, slack: int) -> None:
        """Lets a GPU spend memory that nothing else needs on speed: half on its pool, half on running ahead."""
        if self.device != "cpu":
            self._half_slack = slack // 2
            self._limit_pool(self.pool + self._half_slack)

    def release(self) -> None:
        """Gives all free memory back to the system."""
        mx.clear_cache()
        malloc.trim()

    def decode(
        self, model: Any, footprint: Footprint, states: Sequence[State], tokens: int
    ) -> AbstractContextManager[object]:
        """Surrounds the forward pass of a decode step. It does nothing unless a layer's scratch is large."""
        batch, longest = len(states), max(state.computed for state in states)
        drafted = footprint.prefill(tokens, longest) if tokens > batch else 0
        layer = footprint.decode_layer(batch, longest) + drafted
        room = footprint.decode_layers(batch, longest) + drafted + self._half_slack
        return nullcontext() if room >= footprint.layers_ahead * layer else limit_run_ahead(model, _depth(room, layer))

    def chunk(self, model: Any, states: Sequence[State], estimate: int) -> AbstractContextManager[Cost]:
        """Surrounds one step of prefill, from its forward pass to its evaluation."""
        require_memory(estimate)
        return self.measure(model, states, estimate)

    @contextmanager
    def measure(self, model: Any, states: Sequence[State], estimate: int) -> Iterator[Cost]:
        """The pool may grow by the estimate, so that each layer reuses the last one's buffers. The peak includes it."""
        depth = _depth(estimate + self._half_slack, estimate)
        cost = Cost()
        with self._pooling(depth * estimate):
            in_use, pooled = mx.get_active_memory(), mx.get_cache_memory()
            mx.reset_peak_memory()
            with limit_run_ahead(model, depth, states) as limiter:
                yield cost
            cost.layers, cost.recurrent = limiter.layers, limiter.recurrent
            mx.synchronize()
            if depth == 1 and not pooled:
                # State that the step created is not transient.
                kept = max(mx.get_active_memory(), in_use)
                cost.peak = max(kept, held_by_mlx(), mx.get_peak_memory()) - kept

    @contextmanager
    def _pooling(self, extra: int) -> Iterator[None]:
        mx.synchronize()
        self._limit_pool(self._half_slack)
        mx.set_cache_limit(self._half_slack + extra)
        self._in_chunk = True
        try:
            yield
        finally:
            self._in_chunk = False
            self._limit_pool(self.pool + self._half_slack)
            if self.device == "cpu":
                self.release()  # The CPU's pool evicts nothing, so buffers of one-off sizes would fill it.
                self._note_overhead(self.resident())

    def _limit_pool(self, size: int) -> None:
        """A GPU applies a lower limit only at its next allocation, by when the limit may be up again."""
        mx.set_cache_limit(size)
        if mx.get_cache_memory() > size:
            mx.clear_cache()


def _depth(room: int, layer: int) -> int:
    """How many layers may be queued. Their buffers are freed a little late, so one more must fit in the room."""
    return max(1, room // max(1, layer) - 1)
