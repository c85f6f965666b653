"""Finds a model's `Footprint`: its state from the shapes of its caches, and its transient peaks by a warm-up."""

import contextlib
import os
import time
import tracemalloc
from collections import Counter
from importlib.metadata import version
from math import ceil
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, RotatingKVCache
from pydantic import ValidationError

from lungfish.cache.entry import BLOCK
from lungfish.engine.backends.base import Forward
from lungfish.engine.measure import Cost, Gauge
from lungfish.engine.state import pages
from lungfish.engine.state.layout import Layout
from lungfish.engine.state.live import State
from lungfish.errors import StartupError
from lungfish.memory.ceiling import interpreter_growth
from lungfish.memory.chunks import MIN_CHUNK, SAFETY
from lungfish.memory.fitting import Sample, fit_decode, fit_prefill
from lungfish.memory.footprint import Footprint, Window
from lungfish.messages.base import Message
from lungfish.sizes import format_size

# Odd sizes, so that buffers of unlike kinds never happen to be of one size and share a place in the pool.
_CHUNKS = {"cpu": (36, 100, 250, 506), "gpu": (36, 250, 506, 1018, 2042)}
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


class _Record(Message):
    conditions: str
    footprint: Footprint  # Its `weights` are what the warm-up added to an idle runner.
    samples: list[Sample]  # For whoever wonders where the figures came from.


def measure_footprint(gauge: Gauge, model: Any, forward: Forward, layout: Layout, setup: str) -> Footprint:
    """Measures once for each setup, and remembers: a restarted runner has streams waiting."""
    file = gauge.settings.home / "footprints" / f"{setup}.json"
    conditions = (
        f"{version('lungfish')} {gauge.limit} {gauge.settings.speculation} {os.environ.get('MLX_DISABLE_COMPILE')}"
    )
    gauge.release()
    cold = gauge.resident()
    try:
        record = _Record.model_validate_json(file.read_bytes())
    except (OSError, ValidationError):
        record = None
    if record is None or record.conditions != conditions:
        warm_up = WarmUp(gauge, model, forward, layout)
        footprint, samples = warm_up.footprint(), warm_up.prefills + warm_up.decodes
        del warm_up
        gauge.release()
        added = max(0, gauge.resident() - cold)
        record = _Record(
            conditions=conditions, footprint=footprint.model_copy(update={"weights": added}), samples=samples
        )
        # A torn or missing file only costs another warm-up.
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(record.model_dump_json())
    idle = cold + record.footprint.weights + gauge.pool + interpreter_growth(gauge.device)
    gauge.plan_for(idle)
    return record.footprint.model_copy(update={"weights": idle, "pool": gauge.pool})


class WarmUp:
    """Runs a few small steps at a near context and a far one, within the room that there is."""

    def __init__(self, gauge: Gauge, model: Any, forward: Forward, layout: Layout) -> None:
        self._gauge = gauge
        self._model = model
        self._forward = forward
        self._layout = layout
        self._kind = "cpu" if gauge.device == "cpu" else "gpu"
        self._room = gauge.room()
        self._paced_layers = 0  # In a decode step. 0 where the back end has a forward pass of its own.
        self.prefills: list[Sample] = []
        self.decodes: list[Sample] = []
        # Never evaluated: it has the shapes of all state, at no cost.
        self._traced = layout.new_state()
        self._vocabulary = model(mx.array([[1, 2]]), cache=self._traced.caches).shape[-1]
        self._known = all(type(cache) in (RotatingKVCache, ArraysCache) for cache in self._traced.other)

    def footprint(self) -> Footprint:
        shapes = self._state_footprint()
        near = _NEAR + max((window.size for window in shapes.windows), default=0)
        small, large, *larger = _CHUNKS[self._kind]
        left = self._room - shapes.state(near + large) - shapes.snapshot_at(near + large)
        if left < 0:
            raise StartupError(
                f"Memory backs no running request, whatever --max-running-requests is: {format_size(self._room)} is "
                f"left beside the weights, and one sequence needs {format_size(self._room - left)}. Raise "
                "--memory-budget, close other programs, lower --kv-bits, or choose a smaller --model."
            )
        affordable = left // (shapes.kv_per_token + _WORST_PER_CONTEXT + large * _WORST_PER_PAIR)
        # State of an unknown kind cannot be made up, so its far context has to be computed.
        far = near + max(_LEAST_SPAN, min(affordable, _SPAN[self._kind] if self._known else 3 * BLOCK))
        self.prefills = [
            self._prefill(small, near),
            self._prefill(small, far),
            self._prefill(large, near, _PATIENT_SECONDS if self._kind == "cpu" else _QUICK_SECONDS),
            self._prefill(large, far),
        ]
        # Attention and dense layers cost the same for each token of a chunk. Windows and scans do not.
        straight = not self._traced.other and self._kind == "cpu"
        for chunk in [] if straight else larger:
            so_far = fit_prefill(shapes, self.prefills, straight)
            if so_far.state(near + chunk) + so_far.prefill(chunk, near + chunk) > self._room:
                break
            self.prefills.append(self._prefill(chunk, near))
        self.decodes = [self._decode(context) for context in (near, far)]
        return self._with_decoding(fit_prefill(shapes, self.prefills, straight))

    def _with_decoding(self, footprint: Footprint) -> Footprint:
        # A pipelined GPU has two steps queued. A step that was not paced has been measured whole.
        ahead = min(2 * max(1, self._paced_layers), _LAYERS_AHEAD[self._kind])
        # A GPU's own forward pass may copy KV that it did not write. The CPU's appends to a state's buffers in place.
        moves = self._kind == "gpu" and not self._paced_layers
        footprint = footprint.model_copy(update={"layers_ahead": ahead, "moves_in_chunk": moves})
        row = mx.float32.size * self._vocabulary
        if not self._gauge.settings.speculation:
            return fit_decode(footprint, self.decodes, _SAMPLING_COPIES * row, drafts=0)
        # State that cannot be trimmed is kept from before a draft, in case the draft is wrong.
        kept = 0 if self._layout.trims else footprint.snapshot
        drafts = MIN_CHUNK * _DRAFT_COPIES[self._kind] * row
        return fit_decode(footprint, self.decodes, _SAMPLING_COPIES * row + kept, drafts)

    def _state_footprint(self) -> Footprint:
        windows: Counter[int] = Counter()
        fixed = self._traced.other_bytes
        for cache in self._traced.other:
            if type(cache) is RotatingKVCache and (held := pages.pages_of(cache)):
                windows[cache.max_size] += pages.nbytes(held) // pages.length(held)
                fixed -= pages.nbytes(held)
        growth = 0 if self._known else self._unknown_growth()
        layers = [pages.nbytes(pages.blank(shapes, 1)) for shapes in self._layout.shapes]
        return Footprint(
            weights=0,
            kv_per_token=self._layout.kv_per_token + growth,
            windows=tuple(Window(size=size, per_token=per_token) for size, per_token in windows.items()),
            snapshot=fixed + growth * BLOCK,
            padding=len(self._traced.arrays()) * _PAGE[self._kind],
            move_per_token=ceil(SAFETY * max(layers, default=0)),
        )

    def _unknown_growth(self) -> int:
        """Bytes for each token, on the safe assumption that a cache which grows never stops."""
        state = self._layout.new_state()
        sizes = []
        for _ in range(2):
            self._model(self._tokens(2 * BLOCK), cache=state.caches)
            sizes.append(state.other_bytes)
        return ceil(max(0, sizes[1] - sizes[0]) / (2 * BLOCK))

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
        with self._gauge.measure(self._model, state, estimate=self._room) as cost:
            # The CPU's own layers take some of their scratch from NumPy, which reports it here.
            tracemalloc.start()
            logits = self._forward(self._tokens(tokens), [state.caches])
            mx.eval(state.arrays(), logits if tokens == 1 else [])
            size = logits.nbytes
            del logits
            outside = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        if self._kind == "cpu":
            # Here the sum is steady, and what varies is which kind of layer is first to need a buffer that both use.
            cost.peak, cost.recurrent = cost.peak + outside, 0
        return cost, size

    def _state_at(self, context: int, room_for: int) -> State:
        """What a step costs depends on the shapes of the state and not on its values, so zeros will do."""
        state = self._layout.new_state()
        state.reserve(context + 1 + room_for)
        if not self._known:
            for start in range(0, context, _CHUNKS["cpu"][0]):
                self._forward(self._tokens(min(_CHUNKS["cpu"][0], context - start)), [state.caches])
                mx.eval(state.arrays())
            return state
        for cache in state.paged:
            cache.offset = context
        for cache, traced in zip(state.other, self._traced.other, strict=True):
            if type(cache) is ArraysCache:
                cache.cache = [None if like is None else mx.zeros(like.shape, like.dtype) for like in traced.cache]
            elif held := pages.pages_of(traced):
                pages.install(cache, pages.blank(held, cache.max_size))
                cache.offset, cache._idx = context, cache.max_size
        if not state.other:
            # A back end may move KV that it did not write into buffers of its own. That is no cost of every step.
            self._forward(self._tokens(1), [state.caches])
        mx.eval(state.arrays())
        return state

    def _tokens(self, count: int) -> mx.array:
        return mx.array([[7 * position % self._vocabulary for position in range(count)]])
