"""Latent attention in mlx-lm's code, which absorbs a few tokens where mlx-lm itself expands the context."""

import json
from functools import partial
from pathlib import Path

import mlx.core as mx
import pytest
from mlx_lm.utils import load_model

from lungfish.engine.forward.batch import Batch
from lungfish.engine.forward.batched import BatchedForward
from lungfish.engine.forward.plain import PlainForward
from lungfish.engine.state import Layout
from lungfish.memory.geometry import rough_footprint
from ops.benchmark.loops import counting_ops
from tests.support.engine import prepared, text
from tests.support.models import quantised_model, tiny_model
from tests.support.steps import drafted_step, plain_logits, step

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "mscale_all_dim": 1.0}
glm = partial(tiny_model, "deepseek_v3", model_type="glm4_moe_lite")
# It absorbs up to 96 tokens, and what it expands is far more than their scores.
wide_heads = partial(glm, kv_lora_rank=96, qk_nope_head_dim=32, v_head_dim=64, num_attention_heads=8)
EXPANDED = 8 * (32 + 64) * mx.float32.size  # For each token of context.
MODELS = {
    "GLM": glm,
    "quantised DeepSeek": partial(quantised_model, "deepseek_v3"),
    "plain queries and YaRN": partial(tiny_model, "deepseek_v3", q_lora_rank=None, rope_scaling=YARN),
}


@pytest.mark.parametrize("name", MODELS)
def test_chunks_on_both_sides_of_the_limit_and_batched_drafts_give_unpatched_mlx_lms_logits(name):
    model, reference = (load_model(MODELS[name]())[0] for _ in range(2))
    forward, layout = BatchedForward(model, wide=True), Layout(model)
    assert forward.most_absorbed == 64
    texts, states = [text(138), text(13)], [layout.new_state(), layout.new_state()]
    found = [
        [step(forward, (state, own[state.computed :][:chunk]))[0] for chunk in chunks]
        for state, own, chunks in zip(states, texts, [(65, 64, 2), (7,)], strict=True)
    ]
    for width, kept in ((4, (2, 1)), (1, (1, 1)), (4, (4, 4))):
        rows = [(state, own[state.computed :][:width]) for state, own in zip(states, texts, strict=True)]
        for own, logits, count in zip(found, drafted_step(forward, kept, *rows), kept, strict=True):
            own.append(logits[:count])
    for own, logits in zip(texts, found, strict=True):
        assert mx.allclose(mx.concatenate(logits), plain_logits(reference, own), atol=2e-3)


def test_the_drafts_of_a_batch_share_one_pass_over_the_weights():
    loaded = prepared(wide_heads())

    def passes(streams):
        with counting_ops() as ops:
            step(loaded.forward, *((loaded.layout.new_state(), text(3)) for _ in range(streams)))
        return ops["GatherMM"]

    assert passes(3) == passes(1) > 0


def peak_of(loaded, forward, tokens, context):
    state = loaded.layout.new_state()
    state.reserve(context + tokens)
    state.invent(context)
    with loaded.gauge.chunk(loaded.model, [state], 2**30) as cost:
        mx.eval(forward(Batch.of([(state, text(tokens))], wants_logits=False)).state)
    return cost.peak


def test_only_a_long_chunk_expands_the_context_and_the_estimate_knows_which():
    loaded, context = prepared(wide_heads()), 4000
    forward = PlainForward(loaded.model)
    peaks = {tokens: peak_of(loaded, forward, tokens, context) for tokens in (4, 32, 96, 97)}
    assert peaks[4] < 0.2 * EXPANDED * context
    assert peaks[97] - peaks[96] > 0.8 * EXPANDED * context
    for tokens in (32, 96, 97):
        assert peaks[tokens] <= loaded.footprint.prefill(tokens, context + tokens) <= 1.3 * peaks[tokens]


def test_glms_config_alone_says_which_chunks_expand():
    config = json.loads((Path(__file__).parents[2] / "ops/shapes/GLM-4.7-Flash.json").read_text())
    footprint, expanded = rough_footprint(config, 0), 20 * (192 + 256) * 2 * 100_000
    assert footprint.prefill(32, 100_000) < expanded / 4
    assert footprint.prefill(399, 100_000) - footprint.prefill(398, 100_000) > expanded
