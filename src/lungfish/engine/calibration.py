"""Finds a model's `Footprint`: its state from the shapes of its caches, and its transient peaks by a warm-up."""

import os
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import Any

import mlx.core as mx

from lungfish.engine import startup_cache
from lungfish.engine.arrays import nbytes
from lungfish.engine.forward.batch import Batch, Forward
from lungfish.engine.forward.replay import recorded_per_token
from lungfish.engine.measure import Gauge
from lungfish.engine.state import Layout, State
from lungfish.memory.ceiling import interpreter_growth
from lungfish.memory.chunks import MAX_CHUNK, MIN_CHUNK, SAFETY
from lungfish.memory.fitting import (
    FUSING_CHUNKS,
    PROBE_CHUNKS,
    PROBE_SPAN,
    Sample,
    expansion_of,
    fit_decode,
    fit_prefill,
    holds_no_scores,
    scores_of,
)
from lungfish.messages.entry import BLOCK
from lungfish.messages.footprint import Footprint, WindowLayers
from lungfish.sizes import format_size

_LEAST_SPAN = 131
_TRIES = 3
_QUICK_SECONDS = 0.05  # Of processor time, which other programs do not stretch.
_PATIENT_SECONDS = 1.0  # For the one sample from which a CPU's larger chunks and contexts are extrapolated.
_NEAR = 43  # Tokens before a probe's chunk, beyond the widest window.
_MEMORY_PAGE = {"cpu": 4096, "gpu": 16384}
_ENDLESS_WINDOW = 2**31  # Stands for state that keeps every token and cannot be cut back.
# With no limit, MLX queues ten batches of ops ahead. They hold about this many layers.
_LAYERS_AHEAD = {"cpu": 2, "gpu": 32}
_SAMPLING_COPIES = 10  # The logits and their copies, when every sampling rule is on.
_DRAFT_COPIES = {"cpu": 1, "gpu": 5}  # The CPU samples one row at a time.
# Bounds for a probe whose cost is not yet known: 128 heads that expand their keys and values, and score in float32.
_WORST_PER_CONTEXT = 64 * 1024
_WORST_PER_PAIR = 1024

# Bytes for each token of the vocabulary. Measuring these would cost every start what only some requests need.
_ADJUSTER = 9  # A bias, a count, and whether the prompt has it.
_SPELLINGS = 20
_TABLES = 480  # llguidance's tries while they are built. SmolLM2's take 437.
# A matcher grows as it meets new states. Its fixed part is the room for that, until a reading tells of it.
_HOST_COSTS = {"host_per_token": 16, "host_per_bias": 128, "matcher": 2 * 2**20, "matcher_per_character": 100}


def measure_footprint(
    gauge: Gauge, warm_up: Callable[[], "WarmUp"], setup: str, path: str, vocabulary: int
) -> Footprint:
    """Measures once for each setup and way of computing, and remembers: a restarted runner has streams waiting."""
    file = gauge.settings.home / "footprints" / f"{setup}.json"
    conditions = f"{path}; {gauge.limit} {gauge.settings.speculation} {os.environ.get('MLX_DISABLE_COMPILE')}"
    gauge.release()
    cold = gauge.resident()
    if not (record := startup_cache.load(file, conditions)):
        probes = warm_up()
        # The samples are stored only to explain the figures.
        record = {"footprint": probes.footprint().model_dump(), "samples": probes.prefills + probes.decodes}
        del probes
        gauge.release()
        record["added"] = max(0, gauge.resident() - cold)
        startup_cache.store(file, conditions, record)
    idle = cold + record["added"] + gauge.pool + interpreter_growth(gauge.device)
    figures = {"pool": gauge.pool, "adjuster": _ADJUSTER * vocabulary}
    if gauge.device == "cpu":
        idle += _SPELLINGS * vocabulary
        figures |= _HOST_COSTS | {"tables": _TABLES * vocabulary}
    gauge.plan_for(idle)
    return Footprint.model_validate(record["footprint"] | figures | {"weights": idle})


@dataclass
class WarmUp:
    """Runs a few small steps at a short context (`near`) and a long one (`far`), within memory and `limit`."""

    gauge: Gauge
    model: Any
    forward: Forward
    layout: Layout
    vocabulary: int
    limit: int

    def __post_init__(self) -> None:
        self._device = "cpu" if self.gauge.device == "cpu" else "gpu"
        self._room = self.gauge.room()
        self._limited_layers = 0  # In the last step. 0 on a back end's own ops.
        self.prefills: list[Sample] = []
        self.decodes: list[Sample] = []

    def footprint(self) -> Footprint:
        shapes = self._state_footprint()
        small, large, *others = PROBE_CHUNKS[self._device]
        absorbed = self.forward.most_absorbed or MAX_CHUNK  # The fit is to chunks that expand no latents.
        small, large = min(small, self.limit // 8, absorbed // 2), min(large, self.limit // 4, absorbed)
        near = min(_NEAR + self.layout.widest_window, self.limit // 2)
        left = self._room - shapes.state(near + large) - shapes.snapshot_at(near + large)
        if left < 0:
            raise self.gauge.shortage(
                "Memory backs no running request, whatever --max-running-requests is: one sequence needs "
                f"{format_size(self._room - left)} beside the weights"
            )

        def far_for(chunk: int) -> int:
            affordable = left // (shapes.kv_per_token + _WORST_PER_CONTEXT + chunk * _WORST_PER_PAIR)
            # Opaque state cannot be made up, so its far context has to be computed.
            span = min(affordable, 3 * BLOCK if self.layout.opaque else PROBE_SPAN[self._device])
            return min(near + max(_LEAST_SPAN, span), self.limit - chunk)

        far = far_for(large)
        self.prefills = [
            self._prefill(small, near),
            self._prefill(small, far),
            self._prefill(large, near, _PATIENT_SECONDS if self._device == "cpu" else _QUICK_SECONDS),
            self._prefill(large, far),
        ]
        # Attention, dense layers and the CPU's own ops cost the same for each token. MLX's windows and scans do not.
        straight = self._device == "cpu" and (self.forward.in_place or self.layout.reuse == "anywhere")
        if absorbed < MAX_CHUNK and (end := far_for(absorbed + 1)) > near:
            shapes = self._with_expansion(shapes, fit_prefill(shapes, self.prefills, straight), absorbed, near, end)
        for chunk in [] if straight else others:
            so_far = fit_prefill(shapes, self.prefills, straight)
            end = near + chunk
            if end > self.limit or so_far.state(end) + so_far.prefill(chunk, end) > self._room:
                break
            self.prefills.append(self._prefill(chunk, near))
        self.decodes = [self._step(1, context) for context in (near, far)]
        if fused := self._first_fused(fit_prefill(shapes, self.prefills, straight)):
            shapes = shapes.model_copy(update={"scored_tokens": fused})
        fitted = fit_prefill(shapes, self.prefills, straight)
        if straight:  # Its probes are too short to show that windows grow for a long chunk.
            grown = fitted.scratch_per_token + sum(window.per_token for window in shapes.windows)
            fitted = fitted.model_copy(update={"scratch_per_token": grown})
        per_context = max(fitted.scratch_per_context, MIN_CHUNK * self.forward.draft_scores_per_pair)
        return self._with_decoding(fitted.model_copy(update={"scratch_per_context": per_context}))

    def _with_expansion(self, shapes: Footprint, fitted: Footprint, absorbed: int, near: int, far: int) -> Footprint:
        """Measures the shortest chunk that expands latents. Without room to, it assumes the worst."""
        chunk, expanded = absorbed + 1, _WORST_PER_CONTEXT
        end = far + chunk
        if fitted.state(end) + fitted.prefill(chunk, end) + end * expanded <= self._room:
            expanded = expansion_of(fitted, self._prefill(chunk, near), self._prefill(chunk, far))
        return shapes.model_copy(update={"most_absorbed": absorbed, "expanded_per_context": expanded})

    def _first_fused(self, fitted: Footprint) -> int | None:
        """A chunk size that holds no attention scores though smaller ones do, at the longest context that fits."""
        for chunk in FUSING_CHUNKS.get(self.gauge.device, ()):
            end = min(self.limit, PROBE_SPAN[self._device])
            while end > chunk and fitted.state(end) + fitted.prefill(chunk, end) > self._room:
                end = end * 3 // 4
            # Only where scores are much of the peak would their absence show.
            if end <= chunk or self.layout.opaque or 3 * scores_of(fitted, chunk, end) < fitted.prefill(chunk, end):
                return None
            if holds_no_scores(fitted, self._step(chunk, end - chunk)):
                return chunk
        return None

    def _with_decoding(self, footprint: Footprint) -> Footprint:
        # A pipelined GPU has two steps queued. A step whose layers were not limited has been measured whole.
        ahead = min(2 * max(1, self._limited_layers), _LAYERS_AHEAD[self._device])
        footprint = footprint.model_copy(update={"layers_ahead": ahead})
        row = mx.float32.size * self.vocabulary
        each = max(_SAMPLING_COPIES * row, self.forward.moved_per_sequence)
        if not self.gauge.settings.speculation:
            return fit_decode(footprint, self.decodes, each, drafts=0)
        # Recurrent state from before a draft is kept beside that after it, unless the step leaves it as it is.
        kept = 0 if self.layout.commits_part or self.forward.in_place else footprint.snapshot
        recorded = recorded_per_token(self.model) if self.forward.replays else 0
        drafts = MIN_CHUNK * (_DRAFT_COPIES[self._device] * row + recorded)
        return fit_decode(footprint, self.decodes, each + kept, drafts)

    def _state_footprint(self) -> Footprint:
        layers = self.layout.new_state().layers
        sizes = [layer.size() for layer in layers]
        windows: Counter[int] = Counter()
        for layer, size in zip(layers, sizes, strict=True):
            if layer.needs_snapshots and size.per_token:
                windows[size.window or _ENDLESS_WINDOW] += size.per_token
        growth = self._opaque_growth() if self.layout.opaque else 0
        # A window that slides holds its old arrays, its new ones, and the blank room that is copied into those.
        moved = max((size.per_token * (size.window + 2 * BLOCK) for size in sizes if size.window), default=0)
        return Footprint(
            weights=0,
            spare=BLOCK * windows.total() + moved if self.forward.in_place else 0,
            kv_per_token=self.layout.kv_per_token + growth,
            windows=tuple(WindowLayers(size=size, per_token=per_token) for size, per_token in windows.items()),
            snapshot=sum(size.fixed for size in sizes) + growth * BLOCK,
            padding=sum(len(layer.like) for layer in layers) * _MEMORY_PAGE[self._device],
            move_per_token=ceil(SAFETY * max((size.per_token for size in sizes if not size.window), default=0)),
        )

    def _opaque_growth(self) -> int:
        """Bytes for each token, on the safe assumption that a cache which grows never stops. Nothing is evaluated."""
        state, step = self.layout.new_state(), min(2 * BLOCK, self.limit // 2)
        sizes = []
        for _ in range(2):
            self.model(mx.array([self._tokens(step)]), cache=state.caches())
            sizes.append(nbytes(state.snapshot_arrays()))
        return ceil(max(0, sizes[1] - sizes[0]) / step)

    def _prefill(self, chunk: int, context: int, seconds: float = _QUICK_SECONDS) -> Sample:
        """The worst of a few tries. The peak comes when the device lags the host, which a quick step may not show."""
        samples: list[Sample] = []
        deadline = time.process_time() + seconds
        while not samples or (len(samples) < _TRIES and time.process_time() < deadline):
            samples.append(self._step(chunk, context))
        return max(samples, key=lambda sample: sample.peak)

    def _step(self, tokens: int, context: int) -> Sample:
        """A step of one token is a decode step. Its peak leaves out the logits, which are counted apart."""
        state = self._state_at(context, room_for=tokens)
        with self.gauge.measure(self.model, [state], estimate=self._room) as cost:
            # The CPU's own layers take some of their scratch from NumPy, which reports it here.
            tracemalloc.start()
            output = self.forward(Batch.of([(state, self._tokens(tokens))], wants_logits=tokens == 1))
            logits = [] if output.logits is None else [output.logits]
            mx.eval(output.state, logits)
            logits_size = nbytes(logits)
            del output, logits
            outside_mlx = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        self._limited_layers = cost.layers
        # On CPU only the total is steady: a buffer that two kinds of layer reuse counts for whichever is first.
        peak, recurrent = (cost.peak + outside_mlx, 0) if self._device == "cpu" else (cost.peak, cost.recurrent)
        return Sample(tokens, context + tokens, max(0, peak - logits_size), recurrent)

    def _state_at(self, context: int, room_for: int) -> State:
        """What a step costs depends on the shapes of the state and not on its values, so zeros will do."""
        state = self.layout.new_state()
        state.reserve(context + room_for)
        if not self.layout.opaque:
            state.invent(context)
            if self.forward.in_place:
                state.buffers()  # The first use copies the state, which later steps do not.
        while missing := min(PROBE_CHUNKS["cpu"][0], context - state.computed):
            mx.eval(self.forward(Batch.of([(state, self._tokens(missing))], wants_logits=False)).state)
            state.commit(missing)
        return state

    def _tokens(self, count: int) -> list[int]:
        return [7 * position % self.vocabulary for position in range(count)]
