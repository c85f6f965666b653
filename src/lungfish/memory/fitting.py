"""Fits the transient memory of a `Footprint` to the measured peaks of a few small steps."""

from collections.abc import Sequence
from itertools import accumulate
from math import ceil
from typing import NamedTuple

from lungfish.memory.chunks import SAFETY
from lungfish.messages.footprint import Footprint

# Above the predictor's margin, so that a chunk which costs what was measured does not raise the prediction.
MARGIN = SAFETY + 0.03

# Odd sizes, so that buffers of unlike kinds never happen to be of one size and share a place in the pool.
# Past 64 tokens a GPU's own ops change method, and their scratch jumps.
PROBE_CHUNKS = {"cpu": (36, 100, 250, 506), "gpu": (36, 250, 66, 506, 1018, 2042)}
# On an M5, MLX fuses attention with heads of 256 only from 512 or 1,024 queries, by its release.
FUSING_CHUNKS = {"metal": (514, 1026)}
PROBE_SPAN = {"cpu": 2003, "gpu": 30011}  # Between the near context and the far one.
_SCORES_MISSING = 7 / 8  # What is left grows at most fourfold by the largest chunk, so the estimate still covers it.


class Sample(NamedTuple):
    tokens: int
    context: int  # After the step.
    peak: int
    recurrent: int = 0  # The part that recurrent layers added. It varies from run to run, but not with the context.


def fit_prefill(footprint: Footprint, samples: Sequence[Sample], straight: bool) -> Footprint:
    """The first four samples are two chunk sizes, each at a short context and a long one. The others are short.

    The cost of a chunk's own tokens is a line if `straight`, and otherwise a curve through the samples.
    """
    small, small_long, large, large_long, *others = samples
    low, high = _per_context(small, small_long), _per_context(large, large_long)
    per_pair = max(0.0, (high - low) / (large.tokens - small.tokens))
    per_context = max(0.0, low - per_pair * small.tokens)
    short = sorted([small, large, *others])
    scored = [sample.tokens if sample.tokens < footprint.scored_tokens else 0 for sample in short]
    rest = [max(0.0, at.peak - at.context * (per_context + per_pair * n)) for at, n in zip(short, scored, strict=True)]
    figures: dict[str, object] = {"scores_per_pair": MARGIN * per_pair, "scratch_per_context": _padded(per_context)}
    if straight:
        # The fixed cost cannot be negative, so the slope is at most that of a line through zero.
        per_token = max(0.0, min((rest[1] - rest[0]) / (large.tokens - small.tokens), rest[1] / large.tokens))
        fixed = max(0.0, rest[0] - per_token * small.tokens)
        figures |= {"scratch": _padded(fixed), "scratch_per_token": _padded(per_token)}
    else:
        rising = accumulate(rest, max)
        figures["scratch_curve"] = tuple((at.tokens, _padded(size)) for at, size in zip(short, rising, strict=True))
    return footprint.model_copy(update=figures)


def expansion_of(footprint: Footprint, short: Sample, long: Sample) -> int:
    """What a chunk took for each token of context, beyond the fit to smaller ones."""
    fitted = footprint.scratch_per_context + long.tokens * footprint.scores_per_pair
    return max(0, ceil(MARGIN * _per_context(short, long) - fitted))


def scores_of(footprint: Footprint, tokens: int, context: int) -> float:
    return tokens * context * footprint.scores_per_pair


def holds_no_scores(footprint: Footprint, sample: Sample) -> bool:
    """Whether a probe took what the fit predicts less its scores, or nearly."""
    scores = scores_of(footprint, sample.tokens, sample.context)
    return sample.peak <= footprint.prefill(sample.tokens, sample.context) - _SCORES_MISSING * scores


def fit_decode(footprint: Footprint, samples: Sequence[Sample], each: int, drafts: int) -> Footprint:
    """The samples are one layer of a step, at a short context and a long one. `each` is a sequence's other needs."""
    short, long = samples
    figures = {
        "layer_per_sequence": short.peak,
        "layer_per_context": _per_context(short, long),
        "decode_per_sequence": each,
        "drafts": drafts,
    }
    return footprint.model_copy(update={name: _padded(size) for name, size in figures.items()})


def _per_context(short: Sample, long: Sample) -> float:
    return max(0.0, ((long.peak - long.recurrent) - (short.peak - short.recurrent)) / (long.context - short.context))


def _padded(size: float) -> int:
    return ceil(MARGIN * size)
