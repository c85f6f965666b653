"""From a folder of weights to a model that is tuned, checked and measured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import structlog
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm import utils
from mlx_lm.models.cache import make_prompt_cache

from lungfish.engine import patches, startup_cache
from lungfish.engine.backends import Backend, fast_path_shortfall
from lungfish.engine.backends.mlx_ops import MlxForward
from lungfish.engine.calibration import WarmUp, measure_footprint
from lungfish.engine.distributed import RankGroup
from lungfish.engine.errors import UnsupportedError
from lungfish.engine.forward import timing
from lungfish.engine.forward.batch import Forward
from lungfish.engine.forward.batched import BatchedForward
from lungfish.engine.forward.checking import Checker
from lungfish.engine.forward.plain import PlainForward
from lungfish.engine.forward.tuned import TunedForward
from lungfish.engine.measure import Gauge
from lungfish.engine.sampling import warm_up
from lungfish.engine.state import Layout, setup_of
from lungfish.errors import StartupError
from lungfish.images.footprint import tower_footprint
from lungfish.images.sight import Sight, sight_of
from lungfish.memory.geometry import context_limit, logits_at_start
from lungfish.messages.control import Share
from lungfish.messages.footprint import Footprint
from lungfish.messages.shard import Shard
from lungfish.model_files import ADAPTER_FILES
from lungfish.models.servable import config_problem, own_code_problem
from lungfish.models.steps import StepPaths
from lungfish.models.tasks import config_of
from lungfish.settings import ModelSpec, Settings

log = structlog.get_logger()

_LONGEST_CAUSE = 200
_SHORTEST_PROBE = 64  # Probes go this far whatever limit a model states, unless it has a table of positions.


@dataclass(frozen=True)
class LoadedModel:
    spec: ModelSpec
    model: nn.Module
    backend: Backend
    gauge: Gauge
    layout: Layout
    setup: str
    forward: Forward
    footprint: Footprint
    vocabulary: int
    dtype: mx.Dtype
    context_limit: int
    shard: Shard | None
    sight: Sight | None = None
    ranks: RankGroup = field(default_factory=RankGroup)
    drafter: "LoadedModel | None" = None


def prepare(
    spec: ModelSpec,
    settings: Settings,
    backend: Backend,
    restarted: bool = False,
    setups: Sequence[str] = (),
    share: Share | None = None,
) -> LoadedModel:
    """`setups` are those that the disk tier has."""
    gauge = Gauge(settings, share)
    model, config = load_model(spec, backend, gauge.make_room(spec, wait=restarted))
    return examine(spec, model, config, backend, gauge, setups)


def examine(
    spec: ModelSpec,
    model: nn.Module,
    config: dict[str, Any],
    backend: Backend,
    gauge: Gauge,
    setups: Sequence[str],
    shard: Shard | None = None,
    adapt: Callable[[Forward], Forward] = lambda forward: forward,
) -> LoadedModel:
    """As `measured`, for a model that is to serve requests."""
    loaded = measured(spec, model, config, backend, gauge, setups, shard, adapt)
    steps = loaded.forward.steps
    log.info("model loaded", model=spec.name, device=backend.device, path=backend.compute_path, steps=steps)
    paths = StepPaths(gauge.settings.home, gauge.settings.kernels, bool(fast_path_shortfall()), gauge.settings.shards)
    paths.record(spec, steps)  # For `lungfish models`.
    if not isinstance(sight := sight_of(spec.path), Sight):
        return loaded
    footprint = loaded.footprint.model_copy(update={"tower": tower_footprint(sight, gauge.device)})
    return replace(loaded, sight=sight, footprint=footprint)


def measured(
    spec: ModelSpec,
    model: nn.Module,
    config: dict[str, Any],
    backend: Backend,
    gauge: Gauge,
    setups: Sequence[str] = (),
    shard: Shard | None = None,
    adapt: Callable[[Forward], Forward] = lambda forward: forward,
) -> LoadedModel:
    """Finds out what state a tuned model keeps, how best to run it, and what memory that takes."""
    limit = context_limit(config)
    try:
        logits = model(mx.array([[0]]), cache=make_prompt_cache(model))
        vocabulary, dtype = logits.shape[-1], logits.dtype
        del logits
        layout = Layout(model, spec.kv_bits, _table_positions(model, limit, vocabulary))
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise StartupError(f"{spec.name} does not run as a text model ({cause_of(error)}). Choose another.") from error
    setup = setup_of(spec, layout, dtype, shard, setups)
    longest_probe = layout.positions or max(limit, _SHORTEST_PROBE)
    gauge.require(logits_at_start(vocabulary), f"To be checked beside its weights, {spec.name}")
    checker = Checker(model, layout, vocabulary, dtype, longest_probe, gauge.room(), backend.rounds_inputs)
    passed = gauge.settings.home / "checked" / setup
    forward = adapt(choose_forward(model, layout, backend, checker, passed, longest_probe, gauge.room()))
    del checker
    warm_up(backend.sample, vocabulary, dtype)
    footprint = measure_footprint(
        gauge,
        lambda: WarmUp(gauge, model, forward, layout, vocabulary, longest_probe),
        setup,
        f"{backend.conditions()}; {forward.steps}",
        vocabulary,
    )
    forward.separate()
    return LoadedModel(spec, model, backend, gauge, layout, setup, forward, footprint, vocabulary, dtype, limit, shard)


def choose_forward(
    model: nn.Module, layout: Layout, backend: Backend, checker: Checker, passed: Path, limit: int, room: int
) -> Forward:
    """A check that passes, and a timing, leave a record in the folder `passed`, so that no later start repeats them.

    No sequence in a timing passes `limit` tokens, and nothing here takes more than `room` bytes.
    """

    def flaw_of(name: str, check: Callable[[], str | None]) -> str | None:
        if startup_cache.load(passed / name, backend.conditions()):
            return None
        with backend.checking():
            flaw = check()
        backend.raise_errors()
        if not flaw:
            startup_cache.store(passed / name, backend.conditions(), "passed")
        return flaw

    def replay_flaw(name: str, forward: Forward) -> str | None:
        return None if layout.commits_part else flaw_of(f"{name}-replay", partial(checker.replay_flaw, forward))

    def with_replays(name: str, make: Callable[[bool], Forward]) -> Forward:
        if layout.commits_part or layout.opaque:
            return make(False)
        if flaw := replay_flaw(name, forward := make(True)):
            log.info("after a wrong draft, this model computes the step again", reason=flaw)
        return make(False) if flaw else forward

    def on_mlx_lm() -> Forward:
        for name, wide in (("wide", True), ("batched", False)):
            if not (flaw := flaw_of(name, partial(checker.flaw, BatchedForward(model, wide)))):
                return with_replays(name, partial(BatchedForward, model, wide))
        log.warning("this model cannot be batched, so its sequences take their steps one at a time", reason=flaw)
        return with_replays("plain", partial(PlainForward, model))

    # Lungfish's kernels are known to be faster. Whether fewer of MLX's ops are depends on the device.
    timed = startup_cache.load(passed / "timed", backend.conditions()) if backend.mlx_ops else {}
    if not timing.loses(timed or {}):
        try:
            fast = (
                MlxForward(model, layout, room)
                if backend.mlx_ops
                else TunedForward(model, layout, backend.program, room)
            )
        except UnsupportedError as reason:
            log.info("this model runs on mlx-lm's code", reason=str(reason))
            return on_mlx_lm()
        if flaw := flaw_of("fast", partial(checker.flaw, fast)) or replay_flaw("fast", fast):
            del fast
            log.warning("the device's own ops disagree with mlx-lm on this model, so its code is used", reason=flaw)
            return on_mlx_lm()
        if timed is None:
            timed = timing.speed_ups(fast, on_mlx_lm(), layout, backend.pipelined, limit, room)
            startup_cache.store(passed / "timed", backend.conditions(), timed)
            log.info("timed the fast path against mlx-lm's code", speed_ups=timed)
        if not timing.loses(timed):
            return fast
    log.info("this model runs on mlx-lm's code", reason="it was the faster at the first start", speed_ups=timed)
    return on_mlx_lm()


def _table_positions(model: nn.Module, limit: int, vocabulary: int) -> int | None:
    """The limit, if the model has a table with a row for each position, as GPT-2 does."""
    tables = (layer for layer in model.modules() if isinstance(layer, nn.Embedding | nn.QuantizedEmbedding))
    return limit if limit != vocabulary and any(len(table.weight) == limit for table in tables) else None


def load_model(spec: ModelSpec, backend: Backend, room_bytes: int) -> tuple[nn.Module, dict[str, Any]]:
    """The model with its adapter, in memory and tuned for the device, and its config."""
    with patches.noting_files() as stored:
        model, config = open_model(spec)
    read_weights(model, stored, backend)
    backend.tune(model, room_bytes)
    return model, config


def read_weights(model: nn.Module, stored: list[patches.TensorSource], backend: Backend) -> None:
    """It empties `stored`, which would keep alive what tuning replaces."""
    # Tensors that mlx-lm stacks or cuts would otherwise stay in memory beside their results.
    parameters = {id(array) for _, array in tree_flatten(model.parameters())}
    stored[:] = [source for source in stored if id(source.array) in parameters]
    backend.read_weights(model, stored)
    stored.clear()


def open_model(spec: ModelSpec) -> tuple[nn.Module, dict[str, Any]]:
    """Checks the files' headers against the config, and reads no weights yet."""
    try:
        if problem := own_code_problem(utils.load_config(spec.path), spec.name, spec.trust_remote_code):
            raise StartupError(problem)
        model, config = utils.load_model(
            spec.path, lazy=True, get_model_classes=patches.model_classes, trust_remote_code=spec.trust_remote_code
        )
    except StartupError:
        raise
    except Exception as error:
        raise unloadable(spec, error) from error
    if spec.adapter:
        _add_adapter(model, spec.adapter, spec.name)
    return model, config


def unloadable(spec: ModelSpec, error: Exception) -> StartupError:
    config, cause, step = config_of(spec.path), cause_of(error), "Download it again, or choose another --model."
    if config and (problem := config_problem(config, "It", spec.task)):
        step = problem
    elif "parameters not in model" in cause or cause.startswith("Expected shape"):
        step = "Its tensors are not laid out as MLX expects. Look for the same model under mlx-community."
    return StartupError(f"Cannot load the model in {spec.path} ({cause}). {step}")


def _add_adapter(model: nn.Module, folder: Path, name: str) -> None:
    step = f"--adapter takes a folder that mlx_lm.lora wrote for {name}."
    for file in ADAPTER_FILES:
        if not (folder / file).is_file():
            raise StartupError(f"There is no {file} in {folder}. {step}")
    try:
        utils.load_adapters(model, str(folder))
    except Exception as error:
        raise StartupError(f"Cannot load the adapter in {folder} ({cause_of(error)}). {step}") from error
    # New layers start in training mode, with their dropout on.
    model.eval()


def cause_of(error: Exception) -> str:
    text = f"missing {error}" if isinstance(error, KeyError) else " ".join(str(error).split()).rstrip(".")
    return text if len(text) <= _LONGEST_CAUSE else text[:_LONGEST_CAUSE] + "..."
