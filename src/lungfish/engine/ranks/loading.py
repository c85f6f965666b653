"""Loads one rank's part of a model, and never holds much more than that."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from zlib import crc32

import mlx.core as mx
from mlx import nn

from lungfish.engine import patches
from lungfish.engine.backends import Backend
from lungfish.engine.distributed import RankGroup
from lungfish.engine.forward.batch import Batch, Forward, Output, Tap
from lungfish.engine.forward.plain import PlainForward, no_ids, with_images
from lungfish.engine.loading import LoadedModel, examine, open_model
from lungfish.engine.measure import Gauge
from lungfish.engine.ranks.sharding import SplitError, split_model, trunk_of
from lungfish.errors import StartupError
from lungfish.messages.control import Share
from lungfish.messages.job import Sampling
from lungfish.messages.shard import Shard
from lungfish.settings import ModelSpec, Settings


class _RankBackend(Backend):
    """A device without its own ops, which the other ranks may lack."""

    def __init__(self, device: Backend, shard: Shard) -> None:
        self.device = device.device
        self.compute_path = f"{device.compute_path}; {shard.split} split over {shard.ranks} ranks"
        self.rounds_inputs = device.rounds_inputs
        self._device = device

    def conditions(self) -> str:
        return self._device.conditions()  # The shard is in the setup, which names the records.

    def sample(self, logits: mx.array, samplings: Sequence[Sampling], positions: Sequence[int]) -> mx.array:
        return self._device.sample(logits, samplings, positions)

    def checking(self) -> AbstractContextManager[object]:
        return self._device.checking()

    def raise_errors(self) -> None:
        self._device.raise_errors()


class _RankForward(Forward):
    """Runs every collective of a step before it returns. Evaluating only a chunk's state might skip some."""

    def __init__(self, model: nn.Module, forward: Forward) -> None:
        self.steps, self.most_absorbed = forward.steps, forward.most_absorbed
        self._model, self._trunk = model, trunk_of(model)
        self._forward = forward

    def compute(self, batch: Batch, tap: Tap | None) -> Output:
        if batch.rows[0].wants_logits:
            output = self._forward.compute(batch, tap)
        else:
            [row], inputs = batch.rows, batch.inputs[None]
            ids, options = (inputs, {}) if inputs.ndim == 2 else (no_ids(inputs), {"input_embeddings": inputs})
            with with_images(self._model, batch.rows):
                output = Output(None, self._trunk(ids, row.state.caches(), **options)[0], row.state.arrays())
        mx.eval(output.hidden if output.logits is None else output.logits)
        return output

    def separate(self) -> None:
        self._forward.separate()


def prepare_rank(
    spec: ModelSpec,
    shard: Shard,
    settings: Settings,
    backend: Backend,
    restarted: bool,
    setups: Sequence[str] = (),
    share: Share | None = None,
) -> LoadedModel:
    ranks = RankGroup(shard)
    gauge = Gauge(settings.model_copy(update={"speculation": False}), share)
    model, config = open_model(spec)
    try:
        part = split_model(model, config, shard.split, ranks.group)
    except SplitError as error:
        raise StartupError(
            f"{spec.name} cannot be split by {shard.split}: {error}. `lungfish placement` shows what would work."
        ) from error
    room = gauge.make_room(spec, wait=restarted, part=part)
    _read_weights(model, gauge)
    backend.tune(model, room)
    with patches.offline(shard.ranks):
        loaded = examine(
            spec, model, config, _RankBackend(backend, shard), gauge, setups, shard, partial(_RankForward, model)
        )
    if not ranks.all_equal(crc32(str(loaded.dtype).encode()) >> 1):  # Halved, to fit an int32.
        raise StartupError(
            f"The ranks of {spec.name} compute in different precisions; rank {shard.rank} uses {loaded.dtype}. "
            "Split it over devices of one kind."
        )
    if not ranks.all_min(loaded.forward.steps == "batched"):
        loaded = replace(loaded, forward=_RankForward(model, PlainForward(model)))
    return replace(loaded, ranks=ranks)


def _read_weights(model: nn.Module, gauge: Gauge) -> None:
    """One tensor at a time, since each is read whole and then cut."""

    def read(array: mx.array) -> mx.array:
        own = mx.contiguous(array)  # A mere view would keep the whole alive.
        mx.eval(own)
        gauge.release()
        return own

    for module in model.modules():
        for name in [name for name, value in module.items() if isinstance(value, mx.array)]:
            module[name] = read(module.pop(name))
    mx.eval(model.parameters())
