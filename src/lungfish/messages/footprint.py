"""What a loaded model needs, in bytes. The runner measures it; the scheduler and admission plan with it.

Every figure is monotone in every argument, so a planner may search over them.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from math import ceil

from lungfish.message import Message
from lungfish.messages.entry import Entry, whole_blocks
from lungfish.messages.job import Image, Inputs, Job, Shared

_RUN_AHEAD = 128 * 2**20  # The most that a decode step's queued layers may hold, unless one alone needs more.
_STATE = ("kv_per_token", "windows", "snapshot", "spare", "padding")
_PER_INPUT = 2048  # Python's objects.
_PER_RESULT = 24  # For each of its numbers, with the copies that sending it makes.


class WindowLayers(Message):
    """The layers that attend to the last `size` tokens only."""

    size: int
    per_token: int  # Their KV together.


class TowerFootprint(Message):
    """The vision tower, which is loaded for the first image."""

    weights: int
    scratch: int
    per_pixel: int  # An image's copies on its way through the processor.
    per_patch: int  # Afterwards: its pixels, and one block's activations.
    per_token: int  # Its features, which are held until they have been prefilled.

    def peak(self, image: Image) -> int:
        pixels, tokens = image.size[0] * image.size[1], image.end - image.start
        return self.scratch + max(pixels * self.per_pixel, image.patches * self.per_patch) + tokens * self.per_token


class InputCosts(Message):
    """What a pooling model's inputs need. They leave no state, and those that share a batch fit the chunk's room."""

    width: int  # The numbers in a result.
    fixed: int = 0
    per_token: int
    per_pair: float = 0

    def alone(self, tokens: int) -> int:
        """To compute one input of that length."""
        return self.fixed + ceil(tokens * (self.per_token + tokens * self.per_pair)) if tokens else 0

    def of(self, inputs: Inputs) -> int:
        """What a job holds: the room for its longest input, and its results."""
        return self.alone(inputs.lengths[0]) + len(inputs.lengths) * (_PER_INPUT + _PER_RESULT * self.width)


class Footprint(Message):
    weights: int  # All that an idle runner holds.
    pool: int = 0  # Of that, MLX's free buffers. They are given up for a chunk.

    kv_per_token: int  # Of the layers that keep every token.
    windows: tuple[WindowLayers, ...] = ()
    snapshot: int = 0  # The part of a snapshot that has a fixed size, such as recurrent layers' state.
    spare: int = 0  # The room after a live sequence's windows, and one of them twice while it moves.
    padding: int = 0  # What rounding its arrays up to whole memory pages can add to a sequence or an entry.

    # What a step holds only while it runs. These include the safety margin.
    scratch: int = 0
    scratch_per_token: int = 0
    scratch_curve: tuple[tuple[int, int], ...] = ()  # (chunk, bytes), rising, where the cost is not a straight line.
    scratch_per_context: int = 0  # Keys and values that attention expands or copies.
    scores_per_pair: float = 0  # For each query and key, where attention or its mask is materialised.
    scored_tokens: int = 2**31  # From a chunk of this size on, a fused kernel takes over and holds no scores.
    most_absorbed: int = 2**31  # For a longer chunk, latent attention expands its context,
    expanded_per_context: int = 0  # which takes this much more.
    move_per_token: int = 0  # One layer's KV, held twice while its buffer grows or moves.
    decode_per_sequence: int = 0  # Logits, sampling, and the state from before a draft.
    layer_per_sequence: int = 0  # One layer of a decode step: activations, and the next recurrent state.
    layer_per_context: int = 0
    layers_ahead: int = 1  # How many of those MLX queues at once when nothing limits it.
    drafts: int = 0  # The logits and the replay of a step that checks drafted tokens, whatever its batch.
    drafter: "Footprint | None" = None  # For what its steps hold. Its weights and state are in the figures above.

    # What some jobs need. A figure is 0 where the ceiling does not count the host's memory, and that is what it takes.
    adjuster: int = 0  # For a sequence with penalties or a bias.
    tables: int = 0  # Once, for all the sequences with a grammar.
    matcher: int = 0  # For each of them.
    matcher_per_character: int = 0  # Of its grammar.
    host_per_bias: int = 0  # Each entry of its logit_bias.
    host_per_token: int = 0  # A sequence's lists of tokens.
    tower: TowerFootprint | None = None  # None if the model cannot see.
    inputs: InputCosts | None = None  # Only a pooling model has them.

    def beside(self, drafter: "Footprint", weights: int) -> "Footprint":
        """With a drafter, when the two hold those `weights` together."""
        state = {name: getattr(self, name) + getattr(drafter, name) for name in _STATE}
        moved = max(self.move_per_token, drafter.move_per_token)
        steps = drafter.model_copy(update={"drafts": 0})
        return self.model_copy(update=state | {"weights": weights, "move_per_token": moved, "drafter": steps})

    def shared(self, names: Iterable[Shared]) -> int:
        sizes: dict[Shared, int] = {"tables": self.tables, "tower": self.tower.weights if self.tower else 0}
        return sum(sizes[name] for name in names)

    def seeing(self, images: Sequence[Image], computed: int = 0) -> int:
        """What a sequence needs for those that it has yet to compute. It takes them one at a time."""
        if not (self.tower and (images := [image for image in images if image.end > computed])):
            return 0
        chunks = (self.prefill(image.end - image.start, image.end) for image in images if image.whole)
        return max(map(self.tower.peak, images)) + max(chunks, default=0)

    def to_start(self, job: Job, cached: int = 0, held: frozenset[Shared] = frozenset()) -> int:
        """What a job needs beside its state, with that many tokens cached, on a runner that holds those already."""
        return self.extras(job, cached) + self.seeing(job.images, cached) + self.shared(job.shared(cached) - held)

    def extras(self, job: Job, cached: int = 0) -> int:
        """What a job's sequence holds beside its state."""
        if self.inputs and job.inputs:
            return self.inputs.of(job.inputs)
        grammar = job.constraints.grammar
        matcher = self.matcher + len(grammar) * self.matcher_per_character if grammar else 0
        adjuster = self.adjuster + len(job.sampling.logit_bias) * self.host_per_bias if job.sampling.adjusts else 0
        return matcher + adjuster + sum(len(image.file) for image in job.images if image.end > cached)

    def state(self, tokens: int) -> int:
        """A live sequence with that many tokens computed, spare capacity included."""
        capacity = whole_blocks(tokens)
        fixed = self.snapshot_at(capacity) + self.spare + self.padding
        return (self.kv_per_token + self.host_per_token) * capacity + fixed

    def snapshot_at(self, position: int) -> int:
        """A copy of the state that cannot be cut back."""
        return self.snapshot + sum(window.per_token * min(position, window.size) for window in self.windows)

    def entry(self, entry: Entry) -> int:
        kv = self.kv_per_token * (entry.end - entry.start) + self.padding
        return kv if entry.kind == "block" else kv + self.snapshot_at(entry.end)

    def in_flight(self, entry: Entry) -> int:
        """The extra bytes while an entry is on its way to or from disk: its arrays gathered, and their bytes."""
        return 2 * self.entry(entry)

    def prefill(self, chunk: int, context: int, prompts: int = 1) -> int:
        """The transient peak of one chunk that ends at `context`. Each of its `prompts` attends by itself."""
        if not chunk:
            return 0
        scratch = self.scratch + chunk * self.scratch_per_token + _interpolate(self.scratch_curve, chunk)
        scored = min(chunk, prompts * self.scored_tokens)
        attention = context * self.scratch_per_context + ceil(scored * context * self.scores_per_pair)
        attention += context * self.expanded_per_context if chunk > self.most_absorbed else 0
        return max(scratch + attention, self.drafter.prefill(chunk, context) if self.drafter else 0)

    def decode(self, batch: int, context: int) -> int:
        """The transient peak of one step of `batch` sequences, the longest of which has `context` tokens.

        It also covers moving one of their KV buffers, so a plan holds it even if none of them decodes.
        """
        if not batch:
            return 0
        step = self.drafts + batch * self.decode_per_sequence + self.decode_layers(batch, context)
        step += self.drafter.decode(batch, context) if self.drafter else 0
        return max(step, self.move_per_token * context)

    def decode_layer(self, batch: int, context: int) -> int:
        return batch * (self.layer_per_sequence + context * self.layer_per_context)

    def decode_layers(self, batch: int, context: int) -> int:
        """The room for the layers of a decode step that are queued at once."""
        layer = self.decode_layer(batch, context)
        return min(self.layers_ahead * layer, max(layer, _RUN_AHEAD))


class Capacity(Message):
    """What a model can do within its budget."""

    context: int
    max_running: int  # On one runner.
    budget: int
    footprint: Footprint
    stamp: str | None = None  # Of the files that are loaded.


def padding_step(chunk: int) -> int:
    """A back end may pad a chunk to a multiple of this, which leaves four sizes in each doubling."""
    return 1 << max(0, chunk.bit_length() - 3)  # A quarter of the largest power of two that fits.


def _interpolate(curve: tuple[tuple[int, int], ...], chunk: int) -> int:
    """Interpolates between the measured points. Past them it assumes the worst: that all growth is quadratic."""
    if not curve:
        return 0
    step = padding_step(chunk)
    chunk = step * ceil(chunk / step)
    if chunk <= curve[0][0]:
        return curve[0][1]
    for (left, low), (right, high) in pairwise(curve):
        if chunk <= right:
            return low + (high - low) * (chunk - left) // (right - left)
    (left, low), (right, high) = ((0, 0), *curve)[-2:]
    return high + (high - low) * (chunk**2 - right**2) // (right**2 - left**2)
