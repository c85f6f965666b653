"""From the peaks of a few small steps to the transient figures of a `Footprint`."""

from collections.abc import Sequence
from itertools import accumulate
from math import ceil
from typing import NamedTuple

from lungfish.memory.chunks import SAFETY
from lungfish.messages.footprint import Footprint

# Above the predictor's, so that a chunk which costs just what was measured does not raise the prediction.
MARGIN = SAFETY + 0.03


class Sample(NamedTuple):
    tokens: int
    context: int  # After the step.
    peak: int
    recurrent: int = 0  # The part that recurrent layers added. It varies from run to run, but not with the context.


def fit_prefill(footprint: Footprint, samples: Sequence[Sample], straight: bool) -> Footprint:
    """The first four samples are two chunk sizes, each at a near context and a far one. The others are near."""
    small, small_far, large, large_far, *others = samples
    low, high = _per_context(small, small_far), _per_context(large, large_far)
    per_pair = max(0.0, (high - low) / (large.tokens - small.tokens))
    per_context = max(0.0, low - per_pair * small.tokens)
    near = sorted([small, large, *others])
    rest = [max(0.0, sample.peak - sample.context * (per_context + per_pair * sample.tokens)) for sample in near]
    figures: dict[str, object] = {"scores_per_pair": MARGIN * per_pair, "scratch_per_context": _safe(per_context)}
    if straight:
        # No fixed cost is negative, so a steeper line than one through zero means that the small chunk was lucky.
        per_token = max(0.0, min((rest[1] - rest[0]) / (large.tokens - small.tokens), rest[1] / large.tokens))
        fixed = max(0.0, rest[0] - per_token * small.tokens)
        figures |= {"scratch": _safe(fixed), "scratch_per_token": _safe(per_token)}
    else:
        rising = accumulate(rest, max)
        figures["scratch_curve"] = tuple((at.tokens, _safe(size)) for at, size in zip(near, rising, strict=True))
    return footprint.model_copy(update=figures)


def fit_decode(footprint: Footprint, samples: Sequence[Sample], each: int, drafts: int) -> Footprint:
    """The samples are one layer of a step, at a near context and a far one. `each` is a sequence's other needs."""
    near, far = samples
    figures = {
        "layer_per_sequence": near.peak,
        "layer_per_context": _per_context(near, far),
        "decode_per_sequence": each,
        "drafts": drafts,
    }
    return footprint.model_copy(update={name: _safe(size) for name, size in figures.items()})


def _per_context(near: Sample, far: Sample) -> float:
    return max(0.0, ((far.peak - far.recurrent) - (near.peak - near.recurrent)) / (far.context - near.context))


def _safe(size: float) -> int:
    return ceil(MARGIN * size)
