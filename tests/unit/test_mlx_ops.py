"""The fast path on MLX's own ops, against mlx-lm on a copy of the weights."""

import gc
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models.cache import KVCache, make_prompt_cache
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load_model

from lungfish.engine import patches
from lungfish.engine.architecture import describe
from lungfish.engine.architecture.feed_forward import Activation
from lungfish.engine.architecture.weights import Norm
from lungfish.engine.arrays import nbytes
from lungfish.engine.backends.cuda import generic
from lungfish.engine.backends.mlx_ops import MlxForward, attention, coverage, grouping
from lungfish.engine.backends.mlx_ops.pacing import Pacer
from lungfish.engine.errors import UnsupportedError
from lungfish.engine.forward.batch import Batch, Row
from lungfish.engine.run_ahead import limit_run_ahead
from lungfish.engine.state import Layout
from ops.benchmark.loops import counting_ops
from tests.support.engine import Driver, MlxOpsBackend, PlainBackend, mlx_lm_greedy, prepared, text
from tests.support.models import LIFELIKE, PRINTABLE, lifelike_model, quantised_model, tiny_adapter, tiny_model
from tests.support.steps import drafted_step, plain_logits, step

ROOM = 2**30
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
quantised_experts = partial(quantised_model, "qwen3_5_moe", hidden_size=128)
MODELS = {
    "biases and a tied head": partial(tiny_model, attention_bias=True, mlp_bias=True, tie_word_embeddings=True),
    "scaled rope": partial(quantised_model, "qwen3", rope_scaling=YARN),
    "experts not renormalised": partial(tiny_model, "qwen3_moe", norm_topk_prob=False),
    "a shared expert in the stack": quantised_experts,
    "every expert chosen": partial(tiny_model, "qwen3_5_moe", num_experts=2, num_experts_per_tok=2),
    "a shared expert of another size": partial(tiny_model, "qwen3_5_moe", shared_expert_intermediate_size=96),
}


def on_mlx_ops(model, room=ROOM, kv_bits=16):
    layout = Layout(model, kv_bits)
    return MlxForward(model, layout, room), layout.new_state


def errors(logits, expected):
    logits, expected = (it[:, PRINTABLE.start : PRINTABLE.stop].astype(mx.float32) for it in (logits, expected))
    return mx.linalg.norm(logits - expected, axis=1) / mx.linalg.norm(expected, axis=1)


def decoded_together(forward, new_state, texts, widths):
    """Each text's logits: first a chunk of it alone, and then its last tokens in steps that all share."""
    states = [new_state() for _ in texts]
    logits = [step(forward, (state, own[: -sum(widths)])) for state, own in zip(states, texts, strict=True)]
    for width in widths:
        rows = [(state, own[state.computed :][:width]) for state, own in zip(states, texts, strict=True)]
        for own, more in zip(logits, step(forward, *rows), strict=True):
            own.append(more)
    return [mx.concatenate(own) for own in logits]


def prefilled(forward, new_state, lengths):
    states = [new_state() for _ in lengths]
    for state, length in zip(states, lengths, strict=True):
        state.invent(length)
    step(forward, *((state, [65]) for state in states))
    return states


def active_memory():
    gc.collect()
    mx.synchronize()
    return mx.get_active_memory()


@pytest.mark.parametrize(("name", "room"), [*((name, ROOM) for name in MODELS), ("a shared expert in the stack", 0)])
def test_a_batch_gives_the_plain_logits_as_its_sequences_grow_out_of_one_stack_and_into_another(name, room):
    model, reference = (load_model(MODELS[name]())[0] for _ in range(2))
    texts = [text(length) for length in (262, 12, 259, 45)]
    found = decoded_together(*on_mlx_ops(model, room), texts, widths=[1, 1, 3, 1, 1, 1, 2])
    for own, logits in zip(texts, found, strict=True):
        assert errors(logits, plain_logits(reference, own)).max() < 1e-3


@pytest.mark.parametrize("kind", LIFELIKE)
def test_in_bfloat16_with_real_heads_it_is_as_near_to_float32_as_mlx_lm_is(kind):
    model, narrow, wide = (load_model(lifelike_model(kind))[0] for _ in range(3))
    wide.set_dtype(mx.float32)
    texts = [text(14, seed) for seed in range(2)]
    found = decoded_together(*on_mlx_ops(model), texts, widths=[1, 1, 2, 1])
    assert found[0].dtype == mx.bfloat16
    theirs, right = (mx.concatenate([plain_logits(it, own) for own in texts]) for it in (narrow, wide))
    # Medians, since rounding gives a few tokens other experts.
    assert mx.median(errors(mx.concatenate(found), right)) < 1.5 * mx.median(errors(theirs, right))


@pytest.mark.parametrize(("kind", "backend"), [("qwen3", PlainBackend), ("qwen3_5", MlxOpsBackend)])
def test_in_bfloat16_with_real_heads_the_start_up_check_passes(kind, backend):
    loaded = Driver(lifelike_model(kind), backend=backend).loaded
    assert (loaded.dtype, loaded.forward.steps) == (mx.bfloat16, "fast" if backend.mlx_ops else "batched")


def test_it_runs_on_the_products_that_stand_in_while_cuda_checks_it():
    model, reference = (load_model(quantised_experts())[0] for _ in range(2))
    with generic.without_compiling():
        [logits] = decoded_together(*on_mlx_ops(model), [text(36)], widths=[2])
    assert errors(logits, plain_logits(reference, text(36))).max() < 1e-3


@pytest.mark.skipif(mx.default_device() == mx.cpu, reason="on a CPU, compiling takes the C++ compiler a minute")
def test_compiled_steps_give_the_plain_logits():
    model, reference = (load_model(tiny_model("qwen3_5_moe"))[0] for _ in range(2))
    texts = [text(12), text(15)]
    with patches.uncompiled():  # It puts the suite's setting back.
        mx.enable_compile()
        found = decoded_together(*on_mlx_ops(model), texts, widths=[1, 3, 1, 3])
        mx.disable_compile()
    for own, logits in zip(texts, found, strict=True):
        assert errors(logits, plain_logits(reference, own)).max() < 1e-3


def test_a_step_is_submitted_in_parts_and_none_before_its_place_in_the_last_step_is_done(monkeypatch):
    pacer, events = Pacer(8), []
    with monkeypatch.context() as patch:
        patch.setattr(mx, "eval", lambda stream: events.append(("waited", stream)))
        patch.setattr(mx, "async_eval", lambda stream: events.append(("submitted", stream)))
        for layer in range(16):
            pacer.after_layer(layer % 8, layer)
    submitted = [stream for event, stream in events if event == "submitted"]
    assert submitted == [1, 3, 5, 9, 11, 13]
    for stream in submitted[3:]:
        assert events.index(("waited", stream - 8 + 2)) < events.index(("submitted", stream))


def test_layers_of_different_forms_stay_apart():
    def mixed():
        model = load_model(tiny_model("qwen3_5_moe"))[0]
        mlp, attention = model.layers[0].mlp, model.layers[1].self_attn
        mlp.switch_mlp.up_proj = mlp.switch_mlp.up_proj.to_quantized(32, 8)
        mlp.gate = mlp.gate.to_quantized(32, 8)
        attention.q_proj, attention.k_proj = attention.q_proj.to_quantized(32, 4), attention.k_proj.to_quantized(32, 8)
        attention.v_proj = attention.v_proj.to_quantized(32, 4)
        return model

    [logits] = decoded_together(*on_mlx_ops(mixed()), [text(40)], widths=[1, 2])
    assert errors(logits, plain_logits(mixed(), text(40))).max() < 1e-3


def test_joined_weights_are_held_once_and_mlx_lm_still_runs_on_them():
    model = load_model(quantised_experts(num_experts=64))[0]
    expected, layout = plain_logits(model, text(5)), Layout(model)
    mx.eval(expected)
    weights = [array for _, array in tree_flatten(model.parameters())]
    before = active_memory()
    mx.reset_peak_memory()
    forward = MlxForward(model, layout, ROOM)
    assert mx.get_peak_memory() - before < 0.3 * nbytes(weights)
    assert active_memory() - before < 0.1 * nbytes(weights)
    assert errors(plain_logits(model, text(5)), expected).max() < 1e-5
    with counting_ops() as ops:
        step(forward, (layout.new_state(), [65]))
    assert (ops["GatherQMM"], ops["QuantizedMatmul"]) == (2 * 2, 2 * 3 + 1)


def test_without_room_nothing_is_joined():
    model = load_model(quantised_experts(num_experts=64))[0]
    layout, before = Layout(model), active_memory()
    mx.reset_peak_memory()
    MlxForward(model, layout, 0)
    assert mx.get_peak_memory() - before < model.layers[0].mlp.switch_mlp.up_proj.weight.nbytes


def test_sequences_whose_buffers_have_one_size_share_their_ops_unless_they_are_long(monkeypatch):
    forward, new_state = on_mlx_ops(load_model(tiny_model("qwen3_5"))[0])

    def ops_for(*lengths):
        states = prefilled(forward, new_state, lengths)
        with counting_ops() as ops:
            step(forward, *((state, [65]) for state in states))
        return ops

    assert ops_for(3, 9).total() == ops_for(3, 9, 40, 100, 200, 7).total()
    assert ops_for(3, 300, 9, 400)["ScatterAxis"] == 2 * ops_for(3, 9)["ScatterAxis"]
    monkeypatch.setattr(grouping, "MOST_STACKED", 256)
    assert ops_for(3, 300, 9, 400)["SliceUpdate"] == 2 * 2


def test_stacked_state_is_held_once_while_it_steps_grows_and_separates():
    forward, new_state = on_mlx_ops(load_model(tiny_model(num_hidden_layers=8))[0])
    before = active_memory()
    states = prefilled(forward, new_state, [250, 251, 252, 253])

    def size():
        return sum(nbytes(state.arrays()) for state in states)

    assert active_memory() - before < 1.02 * size()
    mx.reset_peak_memory()
    for state in states:
        state.reserve(512)
    step(forward, *((state, [65]) for state in states))
    assert mx.get_peak_memory() - before < 1.3 * size()
    forward.separate()
    del states[1:], state
    assert active_memory() - before < 1.02 * size()


def test_mlx_lm_can_go_on_from_a_state_that_is_still_stacked():
    model = load_model(tiny_model("qwen3_5"))[0]
    forward, new_state = on_mlx_ops(model)
    texts, states = [text(4, seed) for seed in range(2)], [new_state(), new_state()]
    step(forward, *((state, own[:2]) for state, own in zip(states, texts, strict=True)))
    model(mx.array([texts[0][2:3]]), cache=states[0].caches())
    states[0].resume(3)
    logits, _ = step(forward, (states[0], texts[0][3:]), (states[1], texts[1][2:3]))
    assert errors(logits, plain_logits(model, texts[0])[3:]).max() < 1e-3


def test_a_chunks_layers_run_under_the_limit_on_running_ahead():
    model = load_model(tiny_model("qwen3_5"))[0]
    forward, new_state = on_mlx_ops(model)
    state = new_state()
    with limit_run_ahead(model, 1, [state]) as limiter:
        mx.eval(forward(Batch.of([(state, text(40))], wants_logits=False)).state)
    assert limiter.layers == len(model.layers)


def test_embeddings_give_what_their_ids_do():
    model = load_model(tiny_model())[0]
    forward, new_state = on_mlx_ops(model)
    output = forward(Batch(model.model.embed_tokens(mx.array(text(5))), [Row(new_state(), 5)]))
    assert errors(output.logits, plain_logits(model, text(5))).max() < 1e-3
    with pytest.raises(ValueError, match="need 64 features"):
        forward(Batch(mx.zeros((5, 32)), [Row(new_state(), 5)]))


@pytest.mark.parametrize(
    ("kind", "config", "reason"),
    [
        ("gpt_oss", {}, "Attention with this `window`"),
        ("gemma4_text", {}, "Branch with this `post_norm`|Attention with this `value_norm`"),
        ("nemotron_h", {}, "StateSpace"),
        ("deepseek_v3", {"model_type": "glm4_moe_lite"}, "LatentAttention"),
        ("llama", {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 24}, "`window`"),
    ],
)
def test_a_model_with_what_has_no_op_is_refused_before_any_weight_is_joined(kind, config, reason):
    model = load_model(tiny_model(kind, **config))[0]
    layout = Layout(model)
    with counting_ops() as ops, pytest.raises(UnsupportedError, match=reason):
        MlxForward(model, layout, ROOM)
    assert not ops


def test_each_field_that_is_not_computed_is_refused_and_so_is_a_new_one():
    decoder = describe(load_model(tiny_model("qwen3_5_moe"))[0])
    first, second = decoder.layers[1]
    mixer, experts, norm, each = first.body, second.body, first.norm, mx.ones(8)
    mixers = [{"sinks": mx.ones(4)}, {"rotary": None}, {"value": None}, {"value_norm": mixer.key_norm}]
    routers = [{"correction": each}, {"gains": each}, {"norm": norm}]
    halves = [{"router": replace(experts.router, **it)} for it in routers] + [{"shared_gate": None}]
    halves += [{"shared": replace(experts.shared, activation=Activation.GELU)}]
    halves += [{"stack": replace(experts.stack, down=replace(experts.output, bias=mx.ones((8, 64))))}]
    layers = [(replace(first, body=replace(mixer, **it)), second) for it in mixers]
    layers += [(first, replace(second, body=replace(experts, **it))) for it in halves]
    layers += [(first, replace(second, **it)) for it in ({"norm": None}, {"post_norm": norm}, {"body": (second,)})]
    layers += [(first,), (second, first), (first, second, second)]
    for change in [{"embedding_scale": 2.0}, {"logit_limit": 30.0}, *({"layers": [layer]} for layer in layers)]:
        changed = replace(decoder, **change)
        with pytest.raises(UnsupportedError, match="does not compute"):
            coverage.require_ops(changed)
    coverage.require_ops(decoder)
    with patch.dict(coverage._COMPUTED, {Norm: "weight"}), pytest.raises(UnsupportedError, match="`epsilon`"):
        coverage.require_ops(decoder)


@pytest.mark.parametrize(
    ("kind", "bits", "as_on_cuda"), [("qwen3", 8, False), ("qwen3_5", 4, False), ("qwen3", 4, True)]
)
def test_quantised_kv_gives_mlx_lms_logits_alone_in_stacks_and_after_wrong_drafts(monkeypatch, kind, bits, as_on_cuda):
    if as_on_cuda:
        monkeypatch.setattr(attention, "on_cuda", lambda: True)
    model, reference = (load_model(tiny_model(kind))[0] for _ in range(2))
    forward, new_state = on_mlx_ops(model, kv_bits=bits)
    texts, states = [text(length) for length in (261, 12, 45)], [new_state() for _ in range(3)]
    found = [step(forward, (state, own[:-7])) for state, own in zip(states, texts, strict=True)]
    with counting_ops() as ops:
        for width, kept in ((1, 1), (3, 1), (1, 1), (4, 4)):  # The first sequence leaves the stack.
            rows = [(state, own[state.computed :][:width]) for state, own in zip(states, texts, strict=True)]
            for own, logits in zip(found, drafted_step(forward, [kept] * 3, *rows), strict=True):
                own.append(logits[:kept])
    assert bool(ops["QuantizedMatmul"]) != attention.on_cuda()
    for own, logits in zip(texts, found, strict=True):
        caches = [it.to_quantized(32, bits) if type(it) is KVCache else it for it in make_prompt_cache(reference)]
        expected = reference(mx.array([own]), cache=caches)[0]
        # Rounding gives a few values another code, so the measure is what quantising does.
        misses = errors(mx.concatenate(logits), expected)
        assert misses[-7:].max() < 0.3 * errors(plain_logits(reference, own), expected).mean() > misses.mean()


def test_with_quantised_kv_the_estimate_covers_a_long_chunk_and_the_widest_drafts():
    loaded = prepared(tiny_model("qwen3", num_attention_heads=8, num_key_value_heads=1), MlxOpsBackend, kv_bits=8)
    assert loaded.forward.steps == "fast"
    fused = loaded.footprint.model_copy(update={"scores_per_pair": 0})  # As where chunks hold no scores.
    for streams, tokens, footprint in ((1, 200, loaded.footprint), (2, 16, fused)):
        states = [loaded.layout.new_state() for _ in range(streams)]
        for state in states:
            state.reserve(4000 + tokens)
            state.invent(4000)
        with loaded.gauge.chunk(loaded.model, states, ROOM) as cost:
            step(loaded.forward, *((state, text(tokens)) for state in states))
        drafts = footprint.decode_layer(streams, 4000) if streams > 1 else 0
        assert 0 < cost.peak <= footprint.prefill(streams * tokens, 4000 + tokens) + drafts


def adapted(folder, keys, layers):
    """With LoRA on the last `layers`, for the matrices whose names end in one of `keys`, or else for all."""
    model = load_model(folder)[0]
    names = keys and {name for layer in model.layers for name, _ in layer.named_modules() if name.endswith(keys)}
    linear_to_lora_layers(model, layers, {"rank": 4, "scale": 2.0, "dropout": 0.0, "keys": names})
    dice = np.random.default_rng(0)
    shapes = [(name, array.shape) for name, array in tree_flatten(model.parameters()) if "lora_" in name]
    model.load_weights([(name, mx.array(dice.normal(0, 0.1, shape))) for name, shape in shapes], strict=False)
    return model.eval()


@pytest.mark.parametrize(
    ("folder", "keys", "layers", "room"),
    [
        (quantised_experts, None, 2, ROOM),
        (quantised_experts, None, 2, 0),
        (quantised_experts, ("in_proj_b", "k_proj", "switch_mlp.up_proj"), 2, ROOM),
        (quantised_experts, ("shared_expert.down_proj",), 1, ROOM),
        (MODELS["biases and a tied head"], ("q_proj", "v_proj", "up_proj"), 1, ROOM),
    ],
)
def test_adapters_give_mlx_lms_logits_on_whichever_matrices_have_them(folder, keys, layers, room):
    model, reference = (adapted(folder(), keys, layers) for _ in range(2))
    texts = [text(40), text(9)]
    found = decoded_together(*on_mlx_ops(model, room), texts, widths=[1, 3])
    for own, logits in zip(texts, found, strict=True):
        assert errors(logits, plain_logits(reference, own)).max() < 1e-3
    assert errors(found[1], plain_logits(load_model(folder())[0], texts[1])).mean() > 1e-2
    assert errors(found[1], plain_logits(model, texts[1])).max() < 1e-3


def test_the_adapters_of_one_input_take_two_products_unless_there_is_no_room_to_join_them():
    def products(model, room):
        forward, new_state = on_mlx_ops(model, room)
        with counting_ops() as ops:
            step(forward, (new_state(), [65]))
        return ops["Matmul"] + ops["AddMM"]

    plain = products(load_model(quantised_model())[0], ROOM)
    assert [products(adapted(quantised_model(), None, 1), room) - plain for room in (ROOM, 0)] == [4 * 2, 7 * 2]


def test_copies_of_adapters_together_keep_within_the_room():
    model, room = adapted(tiny_model(num_hidden_layers=8), ("down_proj",), 8), 5000
    mx.eval(model.parameters())

    def held(room):
        layout, before = Layout(model), active_memory()
        forward = MlxForward(model, layout, room)
        return active_memory() - before, forward

    assert 0 < held(room)[0] - held(0)[0] <= room


def test_in_bfloat16_an_adapter_and_quantised_kv_pass_the_start_up_check():
    folder = lifelike_model("qwen3")
    assert prepared(folder, MlxOpsBackend, adapter=tiny_adapter(folder), kv_bits=8).forward.steps == "fast"


def test_replies_equal_mlx_lms_as_sequences_join_snapshot_and_leave():
    prompts = [text(length) for length in (3, 40, 250, 20)]
    driver = Driver(tiny_model("qwen3_5_moe"), backend=MlxOpsBackend, chunk=100, snapshots=(10, 45, 256))
    assert driver.loaded.forward.steps == "fast"
    replies = []
    for prompt in prompts:
        replies.append(driver.start(prompt, 16))
        driver.step(3)
    driver.finish()
    assert [reply.tokens for reply in replies] == mlx_lm_greedy(tiny_model("qwen3_5_moe"), prompts, 16)
