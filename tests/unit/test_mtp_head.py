"""Qwen3.5's MTP head against mlx-vlm's, and when a drafter is refused or yields."""

import json
import shutil
from dataclasses import replace
from functools import cache

import mlx.core as mx
import pytest
from structlog.testing import capture_logs

from lungfish.engine.forward.batch import Batch, Row
from lungfish.engine.measure import Gauge
from lungfish.engine.speculation.loading import load_drafter
from lungfish.errors import StartupError
from lungfish.memory.capacity import working_memory
from lungfish.settings import DraftSpec
from tests.support.drafters import head_apart, with_head
from tests.support.engine import MlxOpsBackend, PlainBackend, TunedBackend, prepared, text
from tests.support.vision import vision_model

PROMPT, DEPTH = text(30), 3


@cache
def mlx_vlm_logits(model, head):
    """Of three greedy drafts after the prompt, whose last token the model has yet to compute."""
    from mlx_vlm.speculative.drafters.qwen3_5_mtp.split import Qwen3_5MTPSplitter
    from mlx_vlm.utils import load_model

    target, logits = load_model(model), []
    inside = json.loads((head / "config.json").read_text())["model_type"] != "qwen3_5_mtp"
    drafter = Qwen3_5MTPSplitter().load(head) if inside else load_model(head)
    drafter.reset(target)

    def sampler(scores):
        logits.append(scores[0, 0])
        return scores.argmax(axis=-1)

    ids = mx.array([PROMPT[:-1]])
    hidden = target.language_model.model(ids, cache=target.language_model.make_cache())
    drafter.prefill_from_target_hidden(ids, hidden, PROMPT[-1], sampler)
    drafter.draft_block(PROMPT[-1], None, None, DEPTH + 1, sampler)
    return mx.stack(logits)


def our_logits(loaded):
    hidden = loaded.forward(Batch.of([(loaded.layout.new_state(), PROMPT[:-1])], wants_logits=False)).hidden
    ids, state, logits = mx.array(PROMPT[1:]), loaded.drafter.layout.new_state(), []
    for _ in range(DEPTH):
        output = loaded.drafter.forward(Batch(ids, [Row(state, len(ids))], last_only=True, hidden=hidden))
        state.commit(len(ids))
        logits.append(output.logits[0])
        ids, hidden = output.logits.argmax(axis=-1), output.hidden[-1:]
    return mx.stack(logits)


@pytest.mark.parametrize(
    ("kind", "layout", "backend"),
    [
        *(("qwen3_5_moe", with_head, backend) for backend in (PlainBackend, TunedBackend, MlxOpsBackend)),
        ("qwen3_5_moe", lambda model: with_head(model, experts="alone"), TunedBackend),
        ("qwen3_5_moe", lambda model: head_apart(model, bits=6), TunedBackend),  # With 4, it rounds its inputs.
        ("qwen3_5", with_head, TunedBackend),
        ("qwen3_5", head_apart, PlainBackend),
        ("qwen3_5", lambda model: head_apart(model, bits=4), MlxOpsBackend),
    ],
)
def test_a_head_gives_mlx_vlms_logits_in_either_layout(kind, layout, backend):
    model = vision_model(kind)
    head = layout(model)
    loaded = prepared(head if layout is with_head else model, backend, draft=head)
    assert (loaded.drafter.forward.steps == "fast") == (backend is not PlainBackend)
    assert mx.allclose(our_logits(loaded), mlx_vlm_logits(model, head), atol=2e-3)


@pytest.mark.parametrize(("prefix", "shift"), [("language_model.mtp.", 1), ("mtp.", 1), ("mtp.", 0)])
def test_a_conversion_may_or_may_not_have_shifted_the_norms_of_the_head_it_kept(prefix, shift, tmp_path):
    model = vision_model("qwen3_5")
    file = shutil.copytree(with_head(model), tmp_path / "converted") / "model-mtp.safetensors"
    weights = {name.replace("mtp.", prefix): it + shift * ("norm" in name) for name, it in mx.load(str(file)).items()}
    mx.eval(weights)
    mx.save_safetensors(str(file), weights, {"format": "mlx"})
    found = our_logits(prepared(file.parent, draft=file.parent))
    assert mx.allclose(found, mlx_vlm_logits(model, with_head(model)), atol=2e-3)


def load_beside(head, required, context=None):
    loaded = prepared(vision_model("qwen3_5"))
    draft = DraftSpec(name="the-head", path=head, required=required)
    return load_drafter(replace(loaded, spec=loaded.spec.model_copy(update={"draft": draft, "context": context})))


def test_a_head_that_nobody_named_yields_rather_than_shrink_the_context(monkeypatch):
    head, alone = head_apart(vision_model("qwen3_5")), prepared(vision_model("qwen3_5"))
    exactly = working_memory(alone.footprint, alone.context_limit, checkpoints=True)
    monkeypatch.setattr(Gauge, "budget", lambda self, weights: weights + exactly)
    with capture_logs() as lines:
        yielded = load_beside(head, required=False)
    [warning] = [line for line in lines if line["log_level"] == "warning"]
    assert f"of {alone.context_limit} tokens" in warning["cause"]
    assert (yielded.drafter, yielded.footprint) == (None, alone.footprint)
    kept = load_beside(head, required=False, context=alone.context_limit // 4).footprint
    assert kept.kv_per_token == 2 * alone.footprint.kv_per_token
    assert load_beside(head, required=True).drafter


def test_a_named_drafter_that_does_not_fit_is_refused_with_the_numbers(monkeypatch):
    loaded = prepared(vision_model("qwen3_5"))
    monkeypatch.setattr(loaded.gauge, "limit", loaded.footprint.weights + 2**16)
    with pytest.raises(StartupError, match=r"the-head does not fit beside tiny: the two take \d.+--draft none"):
        load_beside(head_apart(vision_model("qwen3_5")), required=True)


def test_a_head_that_lacks_a_tensor_stops_a_start_only_if_it_was_named(tmp_path):
    file = shutil.copytree(head_apart(vision_model("qwen3_5")), tmp_path / "head") / "model.safetensors"
    weights = {name: array for name, array in mx.load(str(file)).items() if name != "fc.weight"}
    mx.eval(weights)
    mx.save_safetensors(str(file), weights)
    assert not load_beside(file.parent, required=False).drafter
    with pytest.raises(StartupError, match=r"Cannot load the drafter .+fc\.weight"):
        load_beside(file.parent, required=True)
