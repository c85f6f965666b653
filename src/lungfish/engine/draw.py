"""The arithmetic of sampling, written once for MLX on a GPU and for NumPy on a CPU, where MLX is far slower at it.

A token is drawn by the Gumbel trick, with noise that is a hash of (seed, position, token). So a draw depends on
neither its batch nor a restart, and rounding can change it only where the two best tokens all but tie.
`xp` is the array library. Logits are (rows, tokens), and every setting is a column with a value for each row.
"""

import math
import struct
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

from lungfish.messages.job import Sampling

# Below this, a temperature is taken for zero.
_COLD = 1e-5
# Just under 2**-32, so that the largest hash still rounds to a fraction below one.
HASH_TO_FRACTION = 2.3283e-10
# No noise makes up a gap as wide as this.
REACH = 26


def is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < _COLD or sampling.top_k == 1


def needs_ranking(sampling: Sampling) -> bool:
    return not is_greedy(sampling) and (sampling.top_k > 0 or sampling.top_p < 1)


def key_at(seed: int, position: int) -> tuple[int, int]:
    digest = blake2b(struct.pack("<QQ", seed % 2**64, position), digest_size=8).digest()
    multiplier, addend = struct.unpack("<II", digest)
    return multiplier | 1, addend


def rules_of(sampling: Sampling) -> tuple[float, float, float, float, float]:
    """What `draw` takes: the inverse temperature, the weight of noise, top_k, top_p and the widest gap of min_p."""
    if is_greedy(sampling):
        return 1, 0, math.inf, math.inf, math.inf
    return (
        1 / min(sampling.temperature, 1 / _COLD),
        1,
        sampling.top_k if 0 < sampling.top_k < 2**31 else math.inf,
        sampling.top_p if sampling.top_p < 1 else math.inf,
        -math.log(sampling.min_p) if sampling.min_p > 0 else math.inf,
    )


def draw(xp: Any, logits: Any, contenders: Any, tokens: Any, rules: Sequence[Any], keys: Sequence[Any]) -> Any:
    """The winning column of each row. `tokens` are those that the columns stand for.

    `contenders` are logits that include all that top_k leaves, or None if no row needs ranking.
    """
    sharpness, noise, top_k, top_p, widest = rules
    best = (logits if contenders is None else contenders).max(axis=1, keepdims=True)
    gaps = (best - logits) * sharpness
    if contenders is not None:
        ranked = _widest_gap(xp, (best - contenders) * sharpness, top_k, top_p)
        widest = xp.where(xp.minimum(top_k, top_p) < math.inf, xp.minimum(widest, ranked), widest)
    waits = -xp.log1p(-_uniform(xp, keys, tokens))
    return xp.argmin(xp.where(gaps <= widest, gaps + noise * xp.log(waits), math.inf), axis=1)


def _widest_gap(xp: Any, gaps: Any, top_k: Any, top_p: Any) -> Any:
    """How far the last token to keep lies below the best. top_p is a share of what top_k leaves."""
    ordered = xp.sort(gaps, axis=1)
    within_k = xp.arange(gaps.shape[1], dtype=xp.float32) < top_k
    weights = xp.exp(-ordered) * within_k
    mass = xp.cumsum(weights, axis=1)
    kept = within_k & (mass - weights < top_p * mass[:, -1:])
    return xp.where(kept, ordered, 0).max(axis=1, keepdims=True)


def _uniform(xp: Any, keys: Sequence[Any], tokens: Any) -> Any:
    """The shifts and multipliers are those of Chris Wellons's hash lowbias32."""
    multiplier, addend = keys
    bits = tokens * multiplier + addend
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        bits = (bits ^ (bits >> shift)) * xp.array(factor, dtype=xp.uint32)
    return ((bits ^ (bits >> 16)).astype(xp.float32) + 0.5) * HASH_TO_FRACTION
