"""Chooses how to run a model. A faster way is used only once it has been seen to agree with the plain call."""

from pathlib import Path

import structlog
from mlx import nn

from lungfish.engine import records
from lungfish.engine.backends import Backend
from lungfish.engine.errors import UnsupportedError
from lungfish.engine.forward.batch import Forward
from lungfish.engine.forward.batched import BatchedForward
from lungfish.engine.forward.checking import Checker
from lungfish.engine.forward.plain import PlainForward
from lungfish.engine.forward.tuned import TunedForward
from lungfish.engine.state import Layout

log = structlog.get_logger()


def choose_forward(model: nn.Module, layout: Layout, backend: Backend, checker: Checker, passed: Path) -> Forward:
    """A check that passes leaves a record in the folder `passed`, so that a restarted runner need not repeat it."""

    def flaw_of(name: str, forward: Forward) -> str | None:
        if records.recall(passed / name, backend.conditions()):
            return None
        with backend.checking():
            flaw = checker.flaw(forward)
        backend.raise_errors()
        if not flaw:
            records.remember(passed / name, backend.conditions(), "passed")
        return flaw

    try:
        tuned = TunedForward(model, layout, backend.program)
    except UnsupportedError as reason:
        log.info("this model runs on mlx-lm's code", reason=str(reason))
    else:
        if not (flaw := flaw_of("fast", tuned)):
            return tuned
        del tuned
        log.warning("the device's own ops disagree with mlx-lm on this model, so its code is used", reason=flaw)
    for name, wide in (("wide", True), ("batched", False)):
        if not (flaw := flaw_of(name, batched := BatchedForward(model, wide))):
            return batched
    log.warning("this model cannot be batched, so its sequences take their steps one at a time", reason=flaw)
    return PlainForward(model)
