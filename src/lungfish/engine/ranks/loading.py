"""Loads one rank's part of a model, and never holds much more than that."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from zlib import crc32

import mlx.core as mx
from mlx import nn

from lungfish.engine.backends import Backend
from lungfish.engine.forward import Forwarder
from lungfish.engine.loading import LoadedModel, examine, open_model
from lungfish.engine.measure import Gauge
from lungfish.engine.ranks.group import Ranks, offline
from lungfish.engine.ranks.splitting import SplitError, split_model, trunk_of
from lungfish.errors import StartupError
from lungfish.messages.shard import Shard
from lungfish.settings import ModelSpec, Settings


class _RankBackend(Backend):
    """A device without its own ways of stepping, which the other ranks may lack."""

    def __init__(self, device: Backend, shard: Shard) -> None:
        self.device = device.device
        self.compute_path = f"{device.compute_path}; {shard.split} split over {shard.ranks} ranks"


class _RankForwarder(Forwarder):
    def __call__(self, tokens: mx.array, caches: Sequence[list[Any]]) -> mx.array:
        """A chunk gives hidden states in place of logits. Its caches alone may not need every collective."""
        if tokens.shape[1] == 1:
            output = super().__call__(tokens, caches)
        else:
            [own] = caches
            output = trunk_of(self._model)(tokens, own)
        mx.eval(output)
        return output


def prepare_rank(spec: ModelSpec, shard: Shard, settings: Settings, backend: Backend, restarted: bool) -> LoadedModel:
    ranks = Ranks(shard)
    gauge = Gauge(settings.model_copy(update={"speculation": False}))
    model, config = open_model(spec)
    try:
        share = split_model(model, config, shard.split, ranks.group)
    except SplitError as error:
        raise StartupError(
            f"{spec.name} cannot be split by {shard.split}: {error}. `lungfish placement` shows what would work."
        ) from error
    room = gauge.make_room(spec, wait=restarted, share=share)
    _read_weights(model, gauge)
    backend.tune(model, room)
    with offline(shard.ranks):
        loaded = examine(spec, model, config, _RankBackend(backend, shard), gauge, _RankForwarder, shard)
    if not ranks.same(crc32(str(loaded.dtype).encode()) >> 1):
        raise StartupError(
            f"The ranks of {spec.name} compute in different precisions; rank {shard.rank} uses {loaded.dtype}. "
            "Split it over devices of one kind."
        )
    loaded.forward.batches_one = bool(ranks.least(loaded.forward.batches_one))
    return replace(loaded, peers=ranks)


def _read_weights(model: nn.Module, gauge: Gauge) -> None:
    """A tensor is read whole and then cut, so they take turns."""

    def read(array: mx.array) -> mx.array:
        own = mx.contiguous(array)  # A mere view would keep the whole alive.
        mx.eval(own)
        gauge.release()
        return own

    for module in model.modules():
        for name in [name for name, value in module.items() if isinstance(value, mx.array)]:
            module[name] = read(module.pop(name))
    mx.eval(model.parameters())
