"""Loads a model's drafter beside it, and decides whether there is room for it."""

import gc
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import structlog
from mlx import nn
from mlx_lm import utils
from safetensors import safe_open

from lungfish.engine import patches
from lungfish.engine.architecture.qwen3_5_mtp import HeadArguments, MtpHead
from lungfish.engine.loading import LoadedModel, cause_of, measured, read_weights
from lungfish.engine.state.sequence import KEPT_STEPS
from lungfish.errors import StartupError
from lungfish.memory.capacity import SHORT_REQUEST, longest_context, working_memory
from lungfish.memory.chunks import MIN_CHUNK
from lungfish.messages.footprint import Footprint
from lungfish.models.drafts import OR_NONE, check_draft, draft_size
from lungfish.models.heads import head_tensors
from lungfish.settings import DraftSpec, ModelSpec
from lungfish.sizes import format_size

log = structlog.get_logger()

_FUSION_COPIES = 7  # Of a token's hidden state: the model's, and what a head makes of it before its layer.


def load_drafter(loaded: LoadedModel, restarted: bool = False) -> LoadedModel:
    """Raises StartupError only for a drafter that the user named."""
    if not (draft := loaded.spec.draft) or not loaded.gauge.settings.speculation:
        return loaded
    try:
        loaded = _loaded_beside(loaded, draft, restarted)
    except Exception as error:
        if draft.required:
            raise
        log.warning(f"serving without the draft head {draft.name}", model=loaded.spec.name, cause=cause_of(error))
    gc.collect()
    loaded.gauge.release()
    loaded.gauge.plan_for(loaded.footprint.weights)
    return loaded


def _loaded_beside(loaded: LoadedModel, draft: DraftSpec, restarted: bool) -> LoadedModel:
    gauge, backend, alone = loaded.gauge, loaded.backend, loaded.footprint
    is_head = check_draft(loaded.spec, gauge.settings.home) == "head"
    if loaded.layout.reuse == "never":
        raise StartupError(
            f"The state of {loaded.spec.name} cannot be taken back after a draft. Name another model, {OR_NONE}"
        )
    size = draft_size(loaded.spec)
    _require_room(loaded, draft, alone.model_copy(update={"weights": alone.weights + size}))
    gauge.release()
    before, room = gauge.resident(), gauge.make_more_room(draft.name, size, wait=restarted and draft.required)
    stamp = loaded.spec.stamp if draft.path == loaded.spec.path else None
    spec = ModelSpec(name=draft.name, path=draft.path, stamp=stamp, trust_remote_code=loaded.spec.trust_remote_code)
    with patches.noting_files() as stored:
        model, config = _open(spec, loaded.model if is_head else None)
    read_weights(model, stored, backend)
    backend.tune(model, room)
    drafter = measured(spec, model, config, backend, gauge)
    if drafter.layout.reuse == "never":
        raise StartupError(f"The state of {draft.name} cannot be taken back after a draft. Name another drafter.")
    _ = drafter.forward.drafting  # It takes its memory now, to be counted.
    gauge.release()
    weights = max(drafter.footprint.weights, alone.weights + gauge.resident() - before)
    hidden = mx.float32.size * model.norm.weight.size if is_head else 0
    footprint = alone.beside(_as_drafter(drafter, hidden), weights)
    footprint = footprint.model_copy(update={"scratch_per_token": footprint.scratch_per_token + hidden})
    _require_room(loaded, draft, footprint)
    kind = "head" if is_head else "model"
    log.info("drafter loaded", model=loaded.spec.name, drafter=draft.name, kind=kind, its_steps=drafter.forward.steps)
    return replace(loaded, drafter=drafter, footprint=footprint)


def _open(spec: ModelSpec, target: nn.Module | None) -> tuple[nn.Module, dict[str, Any]]:
    """A head, if it is given its `target`."""
    arguments = target and HeadArguments(target.language_model, _written_by_mlx(spec.path))
    try:
        opened: tuple[nn.Module, dict[str, Any]] = utils.load_model(
            spec.path,
            lazy=True,
            get_model_classes=(lambda config: (MtpHead, arguments)) if arguments else patches.model_classes,
            trust_remote_code=spec.trust_remote_code,
        )
    except Exception as error:
        raise StartupError(
            f"Cannot load the drafter in {spec.path} ({cause_of(error)}). Download it again, {OR_NONE}"
        ) from error
    return opened


def _written_by_mlx(folder: Path) -> bool:
    notes = (safe_open(file, "numpy").metadata() for file in head_tensors(folder))  # type: ignore[no-untyped-call]
    return any(it and it.get("format") == "mlx" for it in notes)


def _as_drafter(drafter: LoadedModel, hidden: int) -> Footprint:
    """`hidden` is the size of the state that a head takes with each token. A checkpoint keeps one."""
    own = drafter.footprint
    # A sequence keeps its last steps' hidden states, whole, and the drafter's state from before its drafts.
    kept = KEPT_STEPS * MIN_CHUNK * hidden + own.snapshot_at(drafter.context_limit)
    figures = {
        "scratch_per_token": own.scratch_per_token + _FUSION_COPIES * hidden,
        "snapshot": own.snapshot + hidden,
        "decode_per_sequence": own.decode_per_sequence + kept,
    }
    return own.model_copy(update=figures)


def _require_room(loaded: LoadedModel, draft: DraftSpec, footprint: Footprint) -> None:
    """A named drafter must leave room for a request, and any other for the whole context."""
    gauge, wanted = loaded.gauge, loaded.spec.context or loaded.context_limit
    checkpoints = loaded.layout.reuse == "checkpoints" and gauge.settings.caching
    # Other programs may give their memory back, and the scheduler waits for that.
    budget = gauge.limit if draft.required else gauge.budget(footprint.weights)
    held = longest_context(footprint, budget, wanted, checkpoints)
    if draft.required and held < (short := min(SHORT_REQUEST, wanted)):
        raise StartupError(
            f"The drafter {draft.name} does not fit beside {loaded.spec.name}: the two take "
            f"{format_size(footprint.weights)}, a short request {format_size(working_memory(footprint, short))} more, "
            f"and the budget is {format_size(budget)}. Raise --memory-budget, name a smaller drafter, {OR_NONE}"
        )
    if not draft.required and held < wanted:
        raise StartupError(f"with it, memory holds {held} of {wanted} tokens. It is used with a --context that fits")
