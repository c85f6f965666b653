"""From a folder of weights to a model that is tuned, checked and measured."""

from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx
import structlog
from mlx import nn
from mlx_lm import utils

from lungfish.engine.backends import Backend
from lungfish.engine.calibration import measure_footprint
from lungfish.engine.forward import Forwarder
from lungfish.engine.measure import Gauge
from lungfish.engine.peers import Peers
from lungfish.engine.sampling import warm_up
from lungfish.engine.state import Layout, setup_of
from lungfish.errors import StartupError
from lungfish.memory.footprint import Footprint
from lungfish.memory.geometry import context_limit
from lungfish.messages.shard import Shard
from lungfish.settings import ModelSpec, Settings

log = structlog.get_logger()

_LONGEST_CAUSE = 200


@dataclass(frozen=True)
class LoadedModel:
    spec: ModelSpec
    model: nn.Module
    backend: Backend
    gauge: Gauge
    layout: Layout
    setup: str
    forward: Forwarder
    footprint: Footprint
    vocabulary: int
    dtype: mx.Dtype
    context_limit: int
    shard: Shard | None
    peers: Peers = field(default_factory=Peers)


def prepare(spec: ModelSpec, settings: Settings, backend: Backend, restarted: bool = False) -> LoadedModel:
    gauge = Gauge(settings)
    model, config = load_model(spec, backend, gauge.make_room(spec, wait=restarted))
    return examine(spec, model, config, backend, gauge)


def examine(
    spec: ModelSpec,
    model: nn.Module,
    config: dict[str, Any],
    backend: Backend,
    gauge: Gauge,
    forwarder: type[Forwarder] = Forwarder,
    shard: Shard | None = None,
) -> LoadedModel:
    """Finds out what state a tuned model keeps, how best to run it, and what memory that takes."""
    try:
        layout = Layout(model, spec.kv_bits)
        logits = model(mx.array([[0]]), cache=layout.new_state().caches)
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise StartupError(f"{spec.name} does not run as a text model ({_cause(error)}). Choose another.") from error
    vocabulary, dtype = logits.shape[-1], logits.dtype
    del logits
    place = (shard.rank, shard.ranks) if shard else (0, 1)
    setup = setup_of(spec, layout, backend.compute_path, place)
    passed = gauge.settings.home / "checked" / f"{setup}-{version('lungfish')}"
    forward = forwarder(model, layout, backend.fast_forward(model), passed)
    warm_up(vocabulary, dtype)
    footprint = measure_footprint(gauge, model, forward, layout, setup)
    forward.separate()
    log.info("model loaded", model=spec.name, device=backend.device, path=backend.compute_path, steps=forward.path)
    limit = context_limit(config)
    return LoadedModel(spec, model, backend, gauge, layout, setup, forward, footprint, vocabulary, dtype, limit, shard)


def load_model(spec: ModelSpec, backend: Backend, room_bytes: int) -> tuple[nn.Module, dict[str, Any]]:
    """The model with its adapter, in memory and tuned for the device, and its config."""
    model, config = open_model(spec)
    mx.eval(model.parameters())
    backend.tune(model, room_bytes)
    return model, config


def open_model(spec: ModelSpec) -> tuple[nn.Module, dict[str, Any]]:
    """Checks the files' headers against the config, and reads no weights yet."""
    try:
        if "model_file" in utils.load_config(spec.path) and not spec.trust_remote_code:
            raise StartupError(f"{spec.name} brings Python code of its own. If you trust it, add --trust-remote-code.")
        model, config = utils.load_model(spec.path, lazy=True, trust_remote_code=spec.trust_remote_code)
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(
            f"Cannot load the model in {spec.path} ({_cause(error)}). Download it again, or choose another --model."
        ) from error
    if spec.adapter:
        _add_adapter(model, spec.adapter, spec.name)
    return model, config


def _add_adapter(model: nn.Module, folder: Path, name: str) -> None:
    step = f"--adapter takes a folder that mlx_lm.lora wrote for {name}."
    for file in ("adapter_config.json", "adapters.safetensors"):
        if not (folder / file).is_file():
            raise StartupError(f"There is no {file} in {folder}. {step}")
    try:
        utils.load_adapters(model, str(folder))
    except Exception as error:
        raise StartupError(f"Cannot load the adapter in {folder} ({_cause(error)}). {step}") from error
    # New layers start in training mode, with their dropout on.
    model.eval()


def _cause(error: Exception) -> str:
    text = f"missing {error}" if isinstance(error, KeyError) else " ".join(str(error).split()).rstrip(".")
    return text if len(text) <= _LONGEST_CAUSE else text[:_LONGEST_CAUSE] + "..."
