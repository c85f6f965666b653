"""From a step's logits to its tokens. On a GPU nothing here waits for the device.

A token is drawn by the Gumbel trick, with noise that is a hash of (seed, position, token). So a draw depends on
neither its batch nor a restart, and rounding can change it only where the two best tokens all but tie.
"""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from hashlib import blake2b
from typing import Any

import mlx.core as mx
import numpy as np

from lungfish.engine.arrays import to_host
from lungfish.messages.footprint import RANKED_AT_ONCE
from lungfish.messages.job import Logprobs, Sampling

HASH_TO_FRACTION = 2.3283e-10  # Just under 2**-32, so that the largest hash still rounds to a fraction below one.
REACH = 26  # No noise can lift a token that is this far below the best, after the temperature.
_LEAST_TEMPERATURE = 1e-5  # A lower one counts as zero.
_GROUP = 64  # top_k first narrows the vocabulary down by the peaks of groups of this many logits.


class Adjuster:
    """One sequence's logit_bias and penalties.

    The repetition penalty counts the prompt too, as in transformers. The other two count the reply, as at OpenAI.
    """

    def __init__(self, sampling: Sampling, prompt: Sequence[int], reply: Sequence[int], vocabulary: int) -> None:
        self._sampling = sampling
        self._bias = self._counts = self._in_prompt = None
        if sampling.logit_bias:
            bias = np.zeros(vocabulary, np.float32)
            for token, amount in sampling.logit_bias.items():
                if 0 <= token < vocabulary:
                    bias[token] = amount
            self._bias = mx.array(bias)
        if sampling.repetition_penalty != 1:
            self._in_prompt = _tally(prompt, vocabulary) > 0
        if sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty:
            self._counts = _tally(reply, vocabulary)

    def count(self, token: int) -> None:
        if self._counts is not None:
            self._counts = self._counts.at[token].add(1)

    def __call__(self, logits: mx.array, draft: Sequence[int]) -> mx.array:
        """For logits that follow the reply and then `draft`."""
        sampling = self._sampling
        if (counts := self._counts) is not None:
            if draft:
                counts = counts.at[mx.array(list(draft))].add(1)
            if self._in_prompt is not None:
                penalty = sampling.repetition_penalty
                lowered = mx.where(logits > 0, logits / penalty, logits * penalty)
                logits = mx.where(self._in_prompt | (counts > 0), lowered, logits)
            logits = logits - counts * sampling.frequency_penalty - (counts > 0) * sampling.presence_penalty
        return logits if self._bias is None else logits + self._bias


def _tally(tokens: Sequence[int], vocabulary: int) -> mx.array:
    return mx.array(np.bincount(np.array(tokens, np.int64), minlength=vocabulary).astype(np.float32))


def _is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < _LEAST_TEMPERATURE or sampling.top_k == 1


def _needs_ranking(sampling: Sampling) -> bool:
    return not _is_greedy(sampling) and (sampling.top_k > 0 or sampling.top_p < 1)


def key_at(seed: int, position: int) -> tuple[int, int]:
    digest = blake2b(struct.pack("<QQ", seed % 2**64, position), digest_size=8).digest()
    multiplier, addend = struct.unpack("<II", digest)
    return multiplier | 1, addend


def rules_of(sampling: Sampling) -> tuple[float, float, float, float, float]:
    """For `_draw`: the inverse temperature, the weight of noise, top_k, top_p, and min_p as a gap below the best."""
    if _is_greedy(sampling):
        return 1, 0, math.inf, math.inf, math.inf
    return (
        1 / min(sampling.temperature, 1 / _LEAST_TEMPERATURE),
        1,
        sampling.top_k if 0 < sampling.top_k < 2**31 else math.inf,
        sampling.top_p if sampling.top_p < 1 else math.inf,
        -math.log(sampling.min_p) if sampling.min_p > 0 else math.inf,
    )


def _draw(xp: Any, logits: Any, candidates: Any, tokens: Any, rules: Sequence[Any], keys: Sequence[Any]) -> Any:
    """The winning column of each row. `tokens` are those that the columns stand for.

    `xp` is MLX on a GPU, and NumPy on a CPU, where MLX is far slower at this. Each rule and key is a column with a
    value for each row. `candidates` are logits that include all that top_k leaves, or None if no row needs ranking.
    """
    scale, noise, top_k, top_p, widest = rules
    best = (logits if candidates is None else candidates).max(axis=1, keepdims=True)
    gaps = (best - logits) * scale
    if candidates is not None:
        ranked = _widest_gap(xp, (best - candidates) * scale, top_k, top_p)
        widest = xp.where(xp.minimum(top_k, top_p) < math.inf, xp.minimum(widest, ranked), widest)
    exponentials = -xp.log1p(-_uniform(xp, keys, tokens))
    return xp.argmin(xp.where(gaps <= widest, gaps + noise * xp.log(exponentials), math.inf), axis=1)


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


def sample_on_host(logits: mx.array, samplings: Sequence[Sampling], positions: Sequence[int]) -> mx.array:
    rows = zip(to_host(logits.astype(mx.float32)), samplings, positions, strict=True)
    return mx.array([_sample_row(*row) for row in rows], mx.uint32)


def sample_on_device(logits: mx.array, samplings: Sequence[Sampling], positions: Sequence[int]) -> mx.array:
    if all(map(_is_greedy, samplings)):
        return mx.argmax(logits, axis=1)
    keys = [key_at(sampling.seed, position) for sampling, position in zip(samplings, positions, strict=True)]
    rules = _rules_on_device(tuple(map(rules_of, samplings)))
    ranking = [sampling.top_k for sampling in samplings if _needs_ranking(sampling)]
    candidates = _candidates(logits, max(ranking) if min(ranking) > 0 else logits.shape[1]) if ranking else None
    all_tokens = _all_tokens(logits.shape[1])
    tokens: mx.array = _compiled_draw(logits, candidates, all_tokens, rules, _columns(keys, mx.uint32))
    return tokens


def _candidates(logits: mx.array, count: int) -> mx.array:
    """Some of each row's logits, among which are its `count` largest. Sorting them all would take longer than a step.

    The largest lie in the `count` groups with the highest peaks.
    """
    rows, vocabulary = logits.shape
    if count * _GROUP >= vocabulary:
        return logits
    if spare := -vocabulary % _GROUP:
        logits = mx.pad(logits, [(0, 0), (0, spare)], constant_values=-mx.inf)
    groups = logits.reshape(rows, -1, _GROUP)
    best = mx.argpartition(groups.max(axis=2), -count, axis=1)[:, -count:]
    return mx.take_along_axis(groups, best[..., None], axis=1).flatten(1)


@mx.compile
def _compiled_draw(logits: mx.array, candidates: mx.array | None, *rest: Any) -> Any:
    return _draw(mx, logits.astype(mx.float32), None if candidates is None else candidates.astype(mx.float32), *rest)


def _columns(rows: Sequence[tuple[float, ...]], dtype: mx.Dtype) -> list[mx.array]:
    """Each is made by itself, since cutting one array up would add ops to every step."""
    return [mx.array([[value] for value in column], dtype) for column in zip(*rows, strict=True)]


_rules_on_device = lru_cache(maxsize=8)(partial(_columns, dtype=mx.float32))
_all_tokens = lru_cache(maxsize=1)(partial(mx.arange, dtype=mx.uint32))


def _sample_row(logits: Any, sampling: Sampling, position: int) -> int:
    """Only the tokens that can win are ranked and given noise. A GPU would have to wait to learn which they are."""
    best = int(logits.argmax())
    if _is_greedy(sampling) or not np.isfinite(logits[best]):
        return best
    rules = np.array(rules_of(sampling), np.float32)
    floor = logits[best] - REACH / rules[0]
    if 0 < sampling.top_k * _GROUP < len(logits):
        # A bound will do. np.partition would be exact, but takes as long as a step when many logits are equal.
        peaks = np.maximum.reduceat(logits, np.arange(0, len(logits), _GROUP))
        floor = max(floor, np.sort(peaks)[-sampling.top_k])
    tokens = np.flatnonzero(logits >= floor).astype(np.uint32)
    keys = np.array(key_at(sampling.seed, position), np.uint32)[:, None, None]
    near = logits[tokens][None]
    [winner] = _draw(np, near, near if _needs_ranking(sampling) else None, tokens, list(rules), list(keys))
    return int(tokens[winner])


@dataclass(frozen=True)
class Scores:
    """The model's own log-probabilities at one position, before any bias, penalty or temperature."""

    everything: mx.array
    sampled: mx.array
    best: mx.array
    of_best: mx.array

    @classmethod
    def of(cls, logits: mx.array, token: mx.array, alternatives: int) -> "Scores":
        logits = logits.astype(mx.float32)
        everything = logits - mx.logsumexp(logits)
        count = min(alternatives, len(logits))
        best = mx.argpartition(-everything, count - 1)[:count] if count else mx.zeros(0, mx.uint32)
        return cls(everything, everything[token], best, everything[best])

    def arrays(self) -> list[mx.array]:
        return [self.sampled, self.best, self.of_best]

    def read(self, substitute: int | None) -> Logprobs:
        """`substitute` is the token that took the place of the sampled one, if any did."""
        chosen = self.sampled if substitute is None else self.everything[substitute]
        top = zip(to_host(self.best).tolist(), to_host(self.of_best).tolist(), strict=True)
        return Logprobs(chosen=float(chosen), top=tuple(sorted(top, key=lambda pair: (-pair[1], pair[0]))))


def score_rows(logits: mx.array, tokens: Sequence[int], alternatives: int) -> tuple[Logprobs, ...]:
    """Each token's, from its row of logits. A few rows at a time, since each takes several copies."""

    def of_rows(rows: range) -> list[Logprobs]:
        scores = [Scores.of(logits[row], mx.array(tokens[row]), alternatives) for row in rows]
        mx.eval([it.arrays() for it in scores])
        return [it.read(None) for it in scores]

    rows = range(len(tokens))
    return tuple(it for first in rows[::RANKED_AT_ONCE] for it in of_rows(rows[first : first + RANKED_AT_ONCE]))


def warm_up(sample: Callable[..., mx.array], vocabulary: int, dtype: mx.Dtype) -> None:
    """Compiles each way of sampling now, so that no request waits for it."""
    for sampling in (Sampling(seed=0, temperature=0), Sampling(seed=0), Sampling(seed=0, top_k=20)):
        for rows in (1, 2):
            mx.eval(sample(mx.zeros((rows, vocabulary), dtype), [sampling] * rows, range(rows)))
