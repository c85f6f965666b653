"""The answers of `/api/tags`, `/api/ps` and `/api/show`. They read models' files, so they belong in a thread."""

import hashlib
import json
import math
import time
from collections.abc import Iterable

from lungfish import models
from lungfish.api.ollama.values import tagged, timestamp
from lungfish.images.sight import sees
from lungfish.message import Json
from lungfish.messages.admission import Abilities
from lungfish.messages.status import ModelStatus
from lungfish.models.facts import Facts, facts_of
from lungfish.settings import ModelSpec, Settings

# Of Ollama, whose clients tell from it what they may ask for. This one has thinking, logprobs and Anthropic's API.
VERSION = "0.14.0"

_SIZES = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "vocab_size": "vocab_size",
}


def tags(settings: Settings) -> Json:
    """Without rerankers, for which this dialect has no route."""
    return {"models": [_entry(spec) for spec in models.served(settings) if spec.task != "reranking"]}


def loaded(settings: Settings, statuses: Iterable[ModelStatus]) -> Json:
    def entry(spec: ModelSpec, status: ModelStatus) -> Json:
        listed = _entry(spec)
        return listed | {
            "size_vram": 0 if "cpu" in str(status.device) else listed["size"],
            "context_length": status.context,
            "expires_at": timestamp(time.time() + (math.inf if status.unloads_in is None else status.unloads_in)),
        }

    ready = ((models.find(status.name, settings), status) for status in statuses if status.state == "ready")
    return {"models": [entry(spec, status) for spec, status in ready if spec]}


def shown(spec: ModelSpec, settings: Settings, abilities: Abilities, context: int | None) -> Json:
    """`context` is known once the model has been loaded."""
    facts, seeing = facts_of(spec), sees(spec.path)
    sizes = {name: size for name, key in _SIZES.items() if isinstance(size := facts.config.get(key), int)}
    if context := context or models.expected_context(spec, settings):
        sizes["context_length"] = context
    general = {"architecture": facts.family, "basename": spec.name, "parameter_count": facts.parameters}
    able = {
        "completion": spec.task == "chat",
        "tools": bool(abilities.template),  # A template that has no calls of its own is taught them.
        "thinking": abilities.thinks,
        "vision": seeing,
        "insert": abilities.fills,
        "embedding": spec.task == "embedding",
    }
    return {
        # Some clients fail unless these four are there.
        "license": "",
        "modelfile": "",
        "parameters": _parameters(spec, context),
        "template": abilities.template,
        "details": _details(facts, seeing),
        "model_info": {f"general.{name}": value for name, value in general.items()}
        | {f"{facts.family}.{name}": size for name, size in sizes.items()},
        "capabilities": [name for name, has in able.items() if has],
        "modified_at": timestamp(facts.modified),
    }


def _entry(spec: ModelSpec) -> Json:
    facts = facts_of(spec)
    return {
        "name": tagged(spec.name),
        "model": tagged(spec.name),
        "modified_at": timestamp(facts.modified),
        "size": facts.size,
        "digest": hashlib.sha256(json.dumps([spec.name, facts.size, facts.modified]).encode()).hexdigest(),
        "details": _details(facts, sees(spec.path)),
    }


def _details(facts: Facts, seeing: bool) -> Json:
    scale, unit = (1e9, "B") if facts.parameters >= 1e9 else (1e6, "M")
    return {
        "parent_model": "",
        "format": "safetensors",
        "family": facts.family,
        "families": [facts.family, "clip"] if seeing else [facts.family],  # Older clients know a model that sees by it.
        "parameter_size": f"{facts.parameters / scale:.1f}{unit}",
        "quantization_level": facts.precision,
    }


def _parameters(spec: ModelSpec, context: int | None) -> str:
    """As lines of a Modelfile. Some clients take the context from here."""
    sampling = spec.sampling.model_dump(exclude={"logit_bias"})
    values = {"num_ctx": context, "repeat_penalty": sampling.pop("repetition_penalty"), **sampling}
    return "\n".join(f"{name} {value}" for name, value in values.items() if value is not None)
