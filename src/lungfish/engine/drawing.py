"""From logits to tokens, under each sequence's own rules. A drafter draws here too, so it gets the model's noise."""

from collections.abc import Sequence as Items
from dataclasses import dataclass
from math import ceil

import mlx.core as mx
import numpy as np

from lungfish.engine.arrays import joined
from lungfish.engine.backends import Backend
from lungfish.engine.sequence import Sequence


@dataclass
class Draw:
    """One token to draw."""

    sequence: Sequence
    position: int
    draft: Items[int] = ()  # The tokens between the sequence's own and this one. Only a `ruled` sequence needs them.
    void: bool = False  # Its grammar could not be applied, so its token must not be used.
    failure: Exception | None = None  # Why not, unless the draft is the cause.


def draw(backend: Backend, logits: mx.array, draws: Items[Draw]) -> mx.array:
    """A token for each row. Those of `ruled` sequences come last, so that the others' logits are never copied."""
    free = next((number for number, it in enumerate(draws) if it.sequence.ruled), len(draws))
    groups = [(logits if free == len(draws) else logits[:free], draws[:free])] if free else []
    if ruled := draws[free:]:
        groups.append((_masked(backend, _adjusted(logits[free:] if free else logits, ruled), ruled), ruled))
    samplings = [([it.sequence.job.sampling for it in own], [it.position for it in own]) for _, own in groups]
    return joined([backend.sample(rows, *settings) for (rows, _), settings in zip(groups, samplings, strict=True)])


def _adjusted(logits: mx.array, draws: Items[Draw]) -> mx.array:
    if not any(it.sequence.job.sampling.adjusts for it in draws):
        return logits
    logits = logits.astype(mx.float32)
    return mx.stack([it.sequence.adjuster(logits[number], it.draft) for number, it in enumerate(draws)])


def _masked(backend: Backend, logits: mx.array, draws: Items[Draw]) -> mx.array:
    if not any(it.sequence.job.constraints.grammar for it in draws):
        return logits
    bits = np.full((len(draws), 4 * ceil(logits.shape[1] / 32)), 255, np.uint8)
    for row, it in zip(bits, draws, strict=True):
        if it.sequence.job.constraints.grammar and not it.sequence.halted:
            try:
                mask = it.sequence.constrainer.mask(it.draft)
            except Exception as error:
                mask, it.failure = None, error
            if mask is None:
                it.void = True
            else:  # The grammar knows no token that only pads the model's table.
                row[:] = np.frombuffer(mask[: len(row)].ljust(len(row), b"\0"), np.uint8)
    return backend.mask(logits, bits)
