"""Whether what was seen is right. Pure.

Replies are never compared as text, since in half precision any two ways of computing part at a near-tie. Their
log-probabilities are, given the same tokens before, and the yardstick is what rounding does to mlx-lm's own.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from lungfish.messages.selftest import Expected, Peak, Reply, Scores, Speed
from lungfish.selftest.trials import Resumed
from lungfish.sizes import format_size

_FLOOR = 0.02  # In nats. It covers float32 arithmetic, which a GPU may do with factors of ten bits.
_TYPICAL, _WORST = 2, 10  # Times mlx-lm's own rounding.
_TIE = 1e-3
_MIB = 2**20
# What the server may take for a token, and for a prompt: a multiple of mlx-lm's time, and a server's own seconds.
_DECODE, _PREFILL = (1.25, 0.001), (2.0, 0.25)
_BUSY = 3  # The two are timed apart, so other programs may have slowed only the server.


@dataclass(frozen=True)
class Verdict:
    passed: bool
    detail: str


@dataclass(frozen=True)
class Tolerance:
    """How far off a reply's median token may be, and its worst."""

    typical: float
    worst: float

    @staticmethod
    def of(expected: Iterable[Expected], experts: bool) -> "Tolerance":
        """Rounding sends some tokens to other experts, and those may be off by any amount.

        The median is held to the ninth decile of mlx-lm's own errors, so both are of such tokens if most tokens are.
        """
        noise = sorted(error for each in expected for error in _errors(each.rounded, each.exact))
        worst = math.inf if experts else _WORST * (noise[-1] + _FLOOR)
        return Tolerance(_TYPICAL * noise[len(noise) * 9 // 10] + _FLOOR, worst)


def _errors(found: Sequence[Scores], right: Sequence[Scores]) -> list[float]:
    """At each position, the mean difference over the tokens that both have."""

    def error(one: Scores, other: Scores) -> float:
        mean = fmean([abs(one[token] - other[token]) for token in one.keys() & other.keys()] or [math.inf])
        return math.inf if math.isnan(mean) else mean

    return [error(one, other) for one, other in zip(found, right, strict=True)]


def _agreement(reply: Reply, right: Sequence[Scores], tolerance: Tolerance, first: int = 0) -> Verdict:
    """The median is of the tokens from `first` on."""
    errors = _errors(reply.scores, right)
    typical, worst = median(errors[first:]), max(errors)
    detail = f"off by {typical:.3f} of {tolerance.typical:.3f} allowed, at worst {worst:.3f}"
    if math.isinf(tolerance.typical):
        return Verdict(False, "mlx-lm's own log-probabilities are not finite")
    if math.isinf(worst):
        return Verdict(False, f"{detail}: token {errors.index(worst)} has no score that can be compared")
    if worst > tolerance.worst:
        return Verdict(False, f"{detail} of {tolerance.worst:.3f}, at token {errors.index(worst)}")
    for position, (token, scores) in enumerate(zip(reply.tokens, reply.scores, strict=True)):
        if any(scores[other] > scores[token] + _TIE for other in scores.keys() & reply.allowed):
            return Verdict(False, f"{detail}, but token {position} was not the likeliest")
    return Verdict(typical <= tolerance.typical, detail)


def _against_cold(reply: Reply, expected: Expected, cold: Reply) -> tuple[Scores, ...]:
    """The cold reply's scores up to where the two part, and mlx-lm's from there."""
    positions = range(len(reply.tokens))
    return tuple(cold.scores[at] if reply.tokens[:at] == cold.tokens[:at] else expected.exact[at] for at in positions)


def server(restarts: Mapping[str, int], detail: str) -> Verdict:
    """Clients see nothing of a crash, so the other checks would pass in spite of one."""
    deaths = {role: count - (role == "runner") for role, count in restarts.items()}
    if unasked := [f"{role} ({count})" for role, count in deaths.items() if count > 0]:
        return Verdict(False, f"{detail}; died unasked: {', '.join(unasked)}")
    return Verdict(True, detail)


def logits(replies: Mapping[str, tuple[Reply, Expected]], tolerance: Tolerance) -> Verdict:
    each = {name: _agreement(reply, expected.exact, tolerance) for name, (reply, expected) in replies.items()}
    return Verdict(
        all(it.passed for it in each.values()), "; ".join(f"{name} {it.detail}" for name, it in each.items())
    )


def warm(reply: Reply, expected: Expected, cold: Reply, tolerance: Tolerance) -> Verdict:
    agreement = _agreement(reply, _against_cold(reply, expected, cold), tolerance)
    reused = reply.cached > cold.cached and reply.cached >= len(reply.prompt) // 2
    detail = f"{reply.cached} of {len(reply.prompt)} tokens cached, against {cold.cached}; {agreement.detail}"
    return Verdict(reused and agreement.passed, detail)


def resume(resumed: Resumed, expected: Expected, tolerance: Tolerance) -> Verdict:
    if not resumed.resumes or len(resumed.reply.tokens) <= resumed.first:
        return Verdict(False, f"the reply ended after {len(resumed.reply.tokens)} tokens, and was not resumed")
    agreement = _agreement(resumed.reply, expected.exact, tolerance, resumed.first)
    detail = f"paused {resumed.pause:.1f} s at token {resumed.first}, {resumed.from_disk} tokens from disk"
    return Verdict(agreement.passed, f"{detail}; {agreement.detail}")


def memory(peak: Peak) -> Verdict:
    """Too low an estimate risks swapping, and one far too high costs context."""
    detail = (
        f"predicted {format_size(peak.predicted)}, measured {format_size(peak.measured)}; above the idle runner "
        f"{format_size(peak.predicted - peak.idle)} and {format_size(peak.measured - peak.idle)}"
    )
    low = peak.measured > peak.predicted + max(16 * _MIB, (peak.predicted - peak.idle) // 20)
    high = peak.predicted > 1.25 * peak.measured + 256 * _MIB
    return Verdict(not (low or high), detail)


def speed(ours: Speed, theirs: Speed) -> Verdict:
    def keeps_up(rate: float, other: float, tokens: int, allowance: tuple[float, float]) -> bool:
        return tokens / rate <= (allowance[0] * tokens / other + allowance[1]) * (_BUSY if ours.busy else 1)

    passed = keeps_up(ours.decode, theirs.decode, 1, _DECODE)
    detail = f"decode {ours.decode:.1f} tok/s against {theirs.decode:.1f}"
    if ours.prefill:
        detail += f"; prefill {ours.prefill:.0f} tok/s on {ours.prompt} tokens"
    if ours.prefill and theirs.prefill:
        passed &= keeps_up(ours.prefill, theirs.prefill, ours.prompt, _PREFILL)
        detail += f" against {theirs.prefill:.1f} on {theirs.prompt}"
    return Verdict(passed, detail + ("; the machine was busy" if ours.busy else ""))
