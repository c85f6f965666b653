"""A runner's steering for a model that has only its text side."""

import functools

import mlx.core as mx
import numpy as np

from lungfish.engine.steering import Steerers


@functools.cache
def steerers(model):
    return Steerers(model.spec)


def allowed(model, steerer):
    return np.flatnonzero(np.array(steerer.constrain(mx.zeros(model.vocabulary.size + 40))) == 0)
