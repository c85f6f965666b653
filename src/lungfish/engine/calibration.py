"""Finds a model's `Footprint`: its state from the shapes of its caches, and its transient peaks by a warm-up."""

import os
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable
from math import ceil
from typing import Any

import mlx.core as mx

from lungfish.engine import startup_cache
from lungfish.engine.arrays import nbytes
from lungfish.engine.forward.batch import Batch, Forward
from lungfish.engine.measure import Cost, Gauge
from lungfish.engine.state.layout import Layout
from lungfish.engine.state.sequence import State
from lungfish.errors import StartupError
from lungfish.memory.ceiling import interpreter_growth
from lungfish.memory.chunks import MIN_CHUNK, SAFETY
from lungfish.memory.fitting import Sample, fit_decode, fit_prefill
from lungfish.messages.entry import BLOCK
from lungfish.messages.footprint import Footprint, Window
from lungfish.sizes import format_size

# Odd sizes, so that buffers of unlike kinds never happen to be of one size and share a place in the pool.
# Past 64 tokens a GPU's own ops change method, and their scratch jumps.
_CHUNKS = {"cpu": (36, 100, 250, 506), "gpu": (36, 250, 66, 506, 1018, 2042)}
_SPAN = {"cpu": 2003, "gpu": 30011}  # Between the near context and the far one.
_LEAST_SPAN = 131
_TRIES = 3
_QUICK_SECONDS = 0.05  # Of processor time, which other programs do not stretch.
_PATIENT_SECONDS = 1.0  # For the one sample that all of a CPU's larger chunks and contexts are scaled from.
_NEAR = 43  # Tokens before a probe's chunk, beyond the widest window.
_PAGE = {"cpu": 4096, "gpu": 16384}
# Unpaced, MLX queues ten batches of ops ahead. They hold about this many layers.
_LAYERS_AHEAD = {"cpu": 2, "gpu": 32}
_SAMPLING_COPIES = 10  # The logits and their copies, when every sampling rule is on.
_DRAFT_COPIES = {"cpu": 1, "gpu": 5}  # The CPU samples one row at a time.
# Bounds for a probe whose cost is not yet known: 128 heads that expand their keys and values, and score in float32.
_WORST_PER_CONTEXT = 64 * 1024
_WORST_PER_PAIR = 1024


def measure_footprint(gauge: Gauge, warm_up: Callable[[], "WarmUp"], setup: str, path: str) -> Footprint:
    """Measures once for each setup and way of computing, and remembers: a restarted runner has streams waiting."""
    file = gauge.settings.home / "footprints" / f"{setup}.json"
    conditions = f"{path}; {gauge.limit} {gauge.settings.speculation} {os.environ.get('MLX_DISABLE_COMPILE')}"
    gauge.release()
    cold = gauge.resident()
    if not (record := startup_cache.load(file, conditions)):
        probes = warm_up()
        # The samples are for whoever wonders where the figures came from.
        record = {"footprint": probes.footprint().model_dump(), "samples": probes.prefills + probes.decodes}
        del probes
        gauge.release()
        record["added"] = max(0, gauge.resident() - cold)
        startup_cache.store(file, conditions, record)
    idle = cold + record["added"] + gauge.pool + interpreter_growth(gauge.device)
    gauge.plan_for(idle)
    return Footprint.model_validate(record["footprint"] | {"weights": idle, "pool": gauge.pool})


class WarmUp:
    """Runs a few small steps at a near context and a far one, within the room and the model's `limit`."""

    def __init__(self, gauge: Gauge, model: Any, forward: Forward, layout: Layout, vocabulary: int, limit: int) -> None:
        self._vocabulary = vocabulary
        self._limit = limit
        self._gauge = gauge
        self._model = model
        self._forward = forward
        self._layout = layout
        self._kind = "cpu" if gauge.device == "cpu" else "gpu"
        self._room = gauge.room()
        self._paced_layers = 0  # In a decode step. 0 on a back end's own ops.
        self.prefills: list[Sample] = []
        self.decodes: list[Sample] = []

    def footprint(self) -> Footprint:
        shapes = self._state_footprint()
        small, large, *others = _CHUNKS[self._kind]
        small, large = min(small, self._limit // 8), min(large, self._limit // 4)
        near = min(_NEAR + max((window.size for window in shapes.windows), default=0), self._limit // 2)
        left = self._room - shapes.state(near + large) - shapes.snapshot_at(near + large)
        if left < 0:
            raise StartupError(
                f"Memory backs no running request, whatever --max-running-requests is: {format_size(self._room)} is "
                f"left beside the weights, and one sequence needs {format_size(self._room - left)}. Raise "
                "--memory-budget, close other programs, lower --kv-bits, or choose a smaller --model."
            )
        affordable = left // (shapes.kv_per_token + _WORST_PER_CONTEXT + large * _WORST_PER_PAIR)
        # State of an unknown kind cannot be made up, so its far context has to be computed.
        far = near + max(_LEAST_SPAN, min(affordable, 3 * BLOCK if self._layout.opaque else _SPAN[self._kind]))
        far = min(far, self._limit - large)
        self.prefills = [
            self._prefill(small, near),
            self._prefill(small, far),
            self._prefill(large, near, _PATIENT_SECONDS if self._kind == "cpu" else _QUICK_SECONDS),
            self._prefill(large, far),
        ]
        # Attention, dense layers and the CPU's own ops cost the same for each token. MLX's windows and scans do not.
        straight = self._kind == "cpu" and (self._forward.steps == "fast" or self._layout.reuse == "anywhere")
        for chunk in [] if straight else others:
            so_far = fit_prefill(shapes, self.prefills, straight)
            if (
                near + chunk > self._limit
                or so_far.state(near + chunk) + so_far.prefill(chunk, near + chunk) > self._room
            ):
                break
            self.prefills.append(self._prefill(chunk, near))
        self.decodes = [self._decode(context) for context in (near, far)]
        return self._with_decoding(fit_prefill(shapes, self.prefills, straight))

    def _with_decoding(self, footprint: Footprint) -> Footprint:
        # A pipelined GPU has two steps queued. A step that was not paced has been measured whole.
        ahead = min(2 * max(1, self._paced_layers), _LAYERS_AHEAD[self._kind])
        footprint = footprint.model_copy(update={"layers_ahead": ahead})
        row = mx.float32.size * self._vocabulary
        if not self._gauge.settings.speculation:
            return fit_decode(footprint, self.decodes, _SAMPLING_COPIES * row, drafts=0)
        # State that cannot keep a part of a step is kept from before a draft, in case the draft is wrong.
        kept = 0 if self._layout.commits_part else footprint.snapshot
        drafts = MIN_CHUNK * _DRAFT_COPIES[self._kind] * row
        return fit_decode(footprint, self.decodes, _SAMPLING_COPIES * row + kept, drafts)

    def _state_footprint(self) -> Footprint:
        layers = self._layout.new_state().layers
        sizes = [layer.size() for layer in layers]
        windows: Counter[int] = Counter()
        for size in sizes:
            if size.window and size.per_token:
                windows[size.window] += size.per_token
        growth = self._opaque_growth() if self._layout.opaque else 0
        return Footprint(
            weights=0,
            kv_per_token=self._layout.kv_per_token + growth,
            windows=tuple(Window(size=size, per_token=per_token) for size, per_token in windows.items()),
            snapshot=sum(size.fixed for size in sizes) + growth * BLOCK,
            padding=sum(len(layer.like) for layer in layers) * _PAGE[self._kind],
            move_per_token=ceil(SAFETY * max((size.per_token for size in sizes if not size.window), default=0)),
        )

    def _opaque_growth(self) -> int:
        """Bytes for each token, on the safe assumption that a cache which grows never stops. Nothing is evaluated."""
        state, step = self._layout.new_state(), min(2 * BLOCK, self._limit // 2)
        sizes = []
        for _ in range(2):
            self._model(mx.array([self._tokens(step)]), cache=state.caches())
            sizes.append(nbytes(state.snapshot_arrays()))
        return ceil(max(0, sizes[1] - sizes[0]) / step)

    def _prefill(self, chunk: int, context: int, seconds: float = _QUICK_SECONDS) -> Sample:
        """The worst case is a device slower than the host, as it is on real work. A quick step may miss it."""
        costs: list[Cost] = []
        deadline = time.process_time() + seconds
        while not costs or (len(costs) < _TRIES and time.process_time() < deadline):
            costs.append(self._step(chunk, context)[0])
        worst = max(costs, key=lambda cost: cost.peak)
        return Sample(chunk, context + chunk, worst.peak, worst.recurrent)

    def _decode(self, context: int) -> Sample:
        cost, logits = self._step(1, context)
        self._paced_layers = cost.layers
        return Sample(1, context + 1, max(0, cost.peak - logits), cost.recurrent)

    def _step(self, tokens: int, context: int) -> tuple[Cost, int]:
        state = self._state_at(context, room_for=tokens)
        with self._gauge.measure(self._model, [state], estimate=self._room) as cost:
            # The CPU's own layers take some of their scratch from NumPy, which reports it here.
            tracemalloc.start()
            output = self._forward(Batch.of([(state, self._tokens(tokens))], wants_logits=tokens == 1))
            logits = [] if output.logits is None else [output.logits]
            mx.eval(output.state, logits)
            size = nbytes(logits)
            del output, logits
            outside = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        if self._kind == "cpu":
            # Here the sum is steady, and what varies is which kind of layer is first to need a buffer that both use.
            cost.peak, cost.recurrent = cost.peak + outside, 0
        return cost, size

    def _state_at(self, context: int, room_for: int) -> State:
        """What a step costs depends on the shapes of the state and not on its values, so zeros will do."""
        state = self._layout.new_state()
        state.reserve(context + room_for)
        if not self._layout.opaque:
            state.invent(context)
            if self._forward.steps == "fast":
                state.buffers()  # Taking over the arrays is no cost of every step.
        while missing := min(_CHUNKS["cpu"][0], context - state.computed):
            mx.eval(self._forward(Batch.of([(state, self._tokens(missing))], wants_logits=False)).state)
            state.commit(missing)
        return state

    def _tokens(self, count: int) -> list[int]:
        return [7 * position % self._vocabulary for position in range(count)]
