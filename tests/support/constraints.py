"""A runner's constraints for a model that has only its text side."""

import functools
import tempfile
from pathlib import Path

import numpy as np

from lungfish.engine.constraints import Constrainers

_HOME = tempfile.TemporaryDirectory()


@functools.cache
def constrainers(model):
    return Constrainers(model.spec, Path(_HOME.name))


def allowed(constrainer):
    return np.flatnonzero(np.unpackbits(np.frombuffer(constrainer.mask(), np.uint8), bitorder="little"))


def permits(model, admitted, text):
    constrainer = constrainers(model).start(admitted.job)
    for token in [*model.tokens(text), min(admitted.job.stop_tokens)]:
        if token not in allowed(constrainer):
            return False
        constrainer.accept(token)
    return True
