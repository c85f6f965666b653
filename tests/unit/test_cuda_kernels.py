"""CUDA's ops against mlx-lm's own model in float32: on a GPU if there is one, and otherwise emulated."""

import gc
import shutil
import subprocess
import sys
from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.models import base, gemma4
from mlx_lm.models.cache import QuantizedKVCache
from mlx_lm.utils import load_model

from lungfish.engine import patches
from lungfish.engine.architecture import describe
from lungfish.engine.architecture.qwen3_5_mtp import HeadArguments, MtpHead
from lungfish.engine.backends import Backend
from lungfish.engine.backends.cuda import CudaBackend, generic, program, scratch, weights
from lungfish.engine.backends.cuda.driver import Driver
from lungfish.engine.backends.cuda.program import CudaProgram
from lungfish.engine.backends.cuda.sampler import Sampler
from lungfish.engine.backends.cuda.transfer import Fetcher, Masker
from lungfish.engine.errors import UnsupportedError
from lungfish.engine.forward.batch import Batch, Checked, Row
from lungfish.engine.forward.checking import Checker
from lungfish.engine.forward.plain import PlainForward
from lungfish.engine.forward.tuned import TunedForward
from lungfish.engine.sampling import sample_on_host
from lungfish.engine.state import Layout, kv
from lungfish.messages.constraints import Constraints
from lungfish.messages.job import Sampling
from lungfish.settings import ModelSpec, Settings
from tests.support.cuda import (
    COMMON,
    LONG,
    MEAN_ERROR,
    ON_GPU,
    SHAPES,
    VOCABULARY,
    assert_near,
    build,
    errors,
    reference,
    text,
    tuned,
)
from tests.support.drafters import always_drafting, draft_row_by_row, head_apart
from tests.support.emulator import EmulatedDriver
from tests.support.engine import Driver as EngineDriver
from tests.support.models import LIFELIKE, lifelike_model, quantised_model
from tests.support.steps import drafted_step, plain_logits, step, with_adapter

gpu_only = pytest.mark.skipif(not ON_GPU, reason="needs an NVIDIA GPU")

MODELS = [("llama", "bfloat16"), ("qwen3_moe", "8-bit"), ("qwen3_5", "4-bit"), ("qwen3_5_moe", "mixed")]
MODELS += [("gpt_oss", "mxfp4"), ("gemma4_text", "4-bit"), ("gemma4_text:shared", "8-bit")]
MODELS += [("glm4_moe_lite", "4-bit"), ("nemotron_h", "4-bit")]
if ON_GPU:
    MODELS += [("qwen3", "4-bit"), ("qwen2", "8-bit"), ("qwen3_5_moe", "bfloat16"), ("qwen3_5_moe", "4-bit")]


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    if not (ON_GPU or (sys.platform == "linux" and shutil.which("c++"))):
        pytest.skip("the emulator needs Linux and a C++ compiler")
    with pytest.MonkeyPatch.context() as patch:
        # What a kernel reads and nothing wrote then shows.
        for module in (program, scratch):
            patch.setattr(module, "blank", lambda size: mx.full(-(-size // 2), mx.nan, mx.bfloat16))
        if not ON_GPU:
            patch.setattr(scratch, "WEIGHT_ALIGNMENT", 8)
        yield Driver(tmp_path_factory.mktemp("kernels")) if ON_GPU else EmulatedDriver()


@pytest.mark.parametrize(("family", "form"), MODELS)
def test_any_chunking_of_a_prompt_gives_the_plain_logits(driver, family, form):
    forward, new_state = tuned(driver, build(family, form))
    few = [1, 1, 2, 7, 9, 17, *([16, 33, 64] if ON_GPU else [])]
    long = [65, *([300, 1100] if ON_GPU else [110])]
    last = [1, 3, 1, 1, 1, 2, 1, 1, 5]
    tokens = text(sum(few + long + last), seed=1)
    state, expected = new_state(), plain_logits(reference(family, form), tokens)
    for chunks in (few, long, last):
        start = state.computed
        logits = [step(forward, (state, tokens[state.computed :][:chunk]))[0] for chunk in chunks]
        assert_near(mx.concatenate(logits), expected[start : state.computed])


MIXES = [(5, 1, 2, 3), (1, 1), (3, 1, 70), *([(20,) * 9, (1,) * 35] if ON_GPU else [])]


@pytest.mark.parametrize(
    ("family", "form", "lengths"),
    [(*model, mix) for model in MODELS for mix in (MIXES if ON_GPU or model in MODELS[:4] else MIXES[:1])],
)
def test_sequences_of_very_different_lengths_share_a_step(driver, family, form, lengths):
    forward, new_state = tuned(driver, build(family, form))
    contexts = [255 if ON_GPU else 9, LONG, 1, 3, *range(60, 100)]
    texts = [text(context + 4 * length, seed=context) for context, length in zip(contexts, lengths, strict=False)]
    states = [new_state() for _ in texts]
    rows = list(zip(states, texts, lengths, strict=True))
    step(forward, *((state, tokens[: -4 * length]) for state, tokens, length in rows))
    steps = [
        step(forward, *((state, tokens[state.computed :][:length]) for state, tokens, length in rows)) for _ in range(4)
    ]
    for number, (_, tokens, length) in enumerate(rows):
        expected = plain_logits(reference(family, form), tokens)[-4 * length :]
        assert_near(mx.concatenate([logits[number] for logits in steps]), expected)


@pytest.mark.parametrize(("family", "form"), MODELS[2:4])
def test_the_start_up_check_passes_with_no_quantised_product_of_mlxs(driver, family, form, monkeypatch):
    model = build(family, form)
    monkeypatch.setattr(generic, "_SLICE", 2**14)
    monkeypatch.delattr(generic, "_GATHER_QMM")
    if not ON_GPU:  # There MLX has this only in float32.
        gather = mx.gather_mm
        monkeypatch.setattr(
            mx, "gather_mm", lambda x, *rest, **named: gather(x.astype(mx.float32), *rest, **named).astype(x.dtype)
        )
    with generic.without_compiling():
        assert Checker(model, Layout(model), VOCABULARY, mx.bfloat16, 1000, 2**30).flaw(tuned(driver, model)[0]) is None


@pytest.mark.parametrize(("family", "form"), [MODELS[0], MODELS[3]])
def test_a_step_that_checks_a_draft_rounds_exactly_as_single_steps_do(driver, family, form):
    forward, new_state = tuned(driver, build(family, form))
    states, draft = [new_state(), new_state()], text(16, seed=7)
    for state in states:
        step(forward, (state, text(4025 if ON_GPU else 70, seed=6)))
    singly = [step(forward, (states[0], [token]))[0] for token in draft]
    assert mx.array_equal(step(forward, (states[1], draft))[0], mx.concatenate(singly))


@pytest.mark.parametrize(("family", "form"), [*MODELS[2:4], ("nemotron_h", "4-bit")])
def test_after_a_wrong_draft_the_state_is_exactly_that_of_the_right_tokens(driver, family, form):
    forward, new_state = tuned(driver, build(family, form))
    drafts, kept = [text(length, seed=length) for length in (3, 1, 16, 4, 8)], [2, 1, 9, 4, 1]
    drafted, plain = ([new_state() for _ in drafts] for _ in range(2))
    for _ in range(2):
        drafted_step(forward, kept, *zip(drafted, drafts, strict=True))
        step(forward, *((state, draft[:count]) for state, draft, count in zip(plain, drafts, kept, strict=True)))
    for ours, theirs in zip(drafted, plain, strict=True):
        assert all(map(mx.array_equal, ours.side_arrays(), theirs.side_arrays()))


def test_a_step_whose_inputs_were_expected_before_a_replay_is_the_same(driver):
    forward, new_state = tuned(driver, build("qwen3_5", "4-bit"))

    def logits(expected):
        state, ids = new_state(), mx.array(text(32, seed=1), mx.uint32)
        output = forward(Batch(ids[:2], [Row(state, 2)], drafted=True))
        mx.eval(output.logits)
        if expected:
            forward.expect(ids if expected == "those" else ids + 1)
        output.replay([2])
        state.commit(2)
        return forward(Batch(ids, [Row(state, 32)])).logits

    assert all(mx.array_equal(logits(expected), logits(None)) for expected in ("those", "others"))


def head_of(model, family):
    head = MtpHead(HeadArguments(model.language_model, converted=True).from_dict(COMMON | SHAPES[family]))
    head.update({"layers": [model.layers[1].parameters()]})
    head.fc.weight = mx.random.normal(head.fc.weight.shape, key=mx.random.key(0)).astype(mx.bfloat16) / 16
    head.pre_fc_norm_hidden.weight *= 2
    head.set_dtype(model.model.norm.weight.dtype)
    return head


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe"])
def test_the_graph_of_a_drafters_passes_drafts_as_its_single_passes_do(driver, family):
    forward, new_state = tuned(driver, build(family) if family == "llama" else head_of(build(family), family))
    # All of the first draft is right, none of the second, and a part of the last.
    inputs, drawn = (
        mx.array([1, 2, 3, 4, 5, 6, 7, 8, 9, 10], mx.uint32),
        mx.array([2, 3, 50, 51, 52, 53, 8, 54, 10, 55], mx.uint32),
    )
    hidden = mx.random.normal((10, COMMON["hidden_size"]), mx.bfloat16, key=mx.random.key(1))
    checked = Checked(inputs, drawn, None if family == "llama" else hidden)
    samplings = [Sampling(seed=seed, temperature=0.3 * seed) for seed in range(4)]

    def drafts(drafting):
        rows = [Row(new_state(), length) for length in (3, 2, 1, 4)]
        step(forward, *((row.state, text(2 + row.length, seed=1)) for row in rows))
        tokens = drafting(checked, rows, samplings, [10, 20, 30, 40], 3)
        return Fetcher(driver)(tokens).read()

    found = drafts(forward.drafting)
    assert found[::4] == [50, 51, 53, 54]
    assert found == drafts(partial(draft_row_by_row, forward))


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float32])
def test_the_kernel_masks_the_logits_that_plain_operations_do(driver, dtype):
    masker, vocabulary = Masker(driver), 248_321 if ON_GPU else 4133
    for rows in (1, 3, 2):
        logits = mx.random.normal((rows, vocabulary), dtype, key=mx.random.key(rows))
        bits = np.random.default_rng(rows).integers(0, 256, (rows, 4 * -(-vocabulary // 32)), np.uint8)
        assert mx.array_equal(masker(logits, bits), Backend().mask(logits, bits))


def test_tokens_on_their_way_to_the_host_never_share_a_place(driver):
    fetcher = Fetcher(driver)
    fetches = [fetcher(mx.arange(number, number + 3, dtype=mx.uint32)) for number in range(20)]
    mx.eval([fetch.pending for fetch in fetches])
    assert [fetch.read() for fetch in fetches] == [[number, number + 1, number + 2] for number in range(20)]


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_a_head_gives_its_plain_logits(driver, family):
    def logits(forward, new_state):
        rows = [Row(new_state(), length) for length in (3, 1, 70)]
        return forward(Batch(mx.array(text(74, seed=9)), rows, last_only=True, hidden=hidden)).logits

    hidden = mx.random.normal((74, COMMON["hidden_size"]), key=mx.random.key(1))
    plain = head_of(reference(family, "bfloat16"), family)
    expected = logits(PlainForward(plain), Layout(plain).new_state)
    assert_near(logits(*tuned(driver, head_of(build(family), family))), expected)


@pytest.mark.parametrize(("family", "form"), MODELS)
def test_the_comparison_notices_one_changed_token_in_the_context(family, form):
    tokens = text(12, seed=2)
    changed = [(tokens[0] + 1) % VOCABULARY, *tokens[1:]]
    first, second = reference(family, form)(mx.array([tokens, changed]))[:, 3:]
    assert errors(first, second).mean() > 2 * MEAN_ERROR


@pytest.mark.parametrize(("family", "form"), [("gpt_oss", "mxfp4"), ("gemma4_text:shared", "8-bit")][: 1 + ON_GPU])
def test_a_window_moves_on_under_long_chunks_wrong_drafts_and_snapshots(driver, family, form):
    forward, new_state = tuned(driver, build(family, form))
    state, tokens = new_state(), text(540, seed=3)
    step(forward, (state, tokens[:260]))
    assert len(state.buffers().window) == 24 + 256
    step(forward, (state, tokens[260:510]))
    state.snapshot()
    for _ in range(2):  # The first of these drafts moves the window.
        logits = [drafted_step(forward, [6], (state, tokens[state.computed :][:6] + [0] * 4))[0][:6] for _ in range(5)]
        assert_near(mx.concatenate(logits), plain_logits(reference(family, form), tokens)[510:])
        state.resume(510, state.snapshots[510])


@pytest.mark.parametrize("length", [12, 70])
def test_an_images_tokens_see_each_other_in_windows(driver, length):
    def logits(forward, new_state, mutual=True):
        state = new_state()
        step(forward, (state, text(30, seed=1)))
        return forward(Batch(features, [Row(state, length, mutual=mutual)])).logits

    features = mx.random.normal((length, COMMON["hidden_size"]), key=mx.random.key(0)) / COMMON["hidden_size"] ** 0.5
    plain = gemma4.Model(gemma4.ModelArgs.from_dict({"model_type": "gemma4", "text_config": {}}))
    plain.language_model = reference("gemma4_text:shared", "8-bit")
    expected = logits(PlainForward(plain), Layout(plain).new_state)
    assert_near(logits(*tuned(driver, build("gemma4_text:shared", "8-bit"))), expected)
    assert errors(logits(PlainForward(plain), Layout(plain).new_state, mutual=False), expected).mean() > 2 * MEAN_ERROR


@pytest.mark.parametrize(
    ("family", "form", "bits"),
    [
        ("qwen3_5", "4-bit", 8),
        ("llama", "bfloat16", 4),
        *([("gemma4_text", "4-bit", 8), ("qwen3", "4-bit", 8)] * ON_GPU),
    ],
)
def test_quantised_kv_is_written_and_read_as_mlx_lm_does(driver, family, form, bits):
    def logits(forward, states, lengths):
        rows = [(state, text(length, seed=length)) for state, length in zip(states, lengths, strict=True)]
        return mx.concatenate(step(forward, *rows))

    forward, new_state = tuned(driver, build(family, form), bits)
    plain = reference(family, form)
    ours, theirs = ([make() for _ in range(2)] for make in (new_state, Layout(plain, bits).new_state))
    if ON_GPU:
        patches.route_attention(plain, generic.attend)
    for lengths in ((LONG // 2, 3), (1, 1), (2, 5)):
        found, expected = logits(forward, ours, lengths), logits(PlainForward(plain), theirs, lengths)
        # A value that rounds to the next of 16 codes moves far.
        assert errors(found, expected).mean() < MEAN_ERROR * (3 if bits == 4 else 1)
    for state, other in zip(ours, theirs, strict=True):
        stored = [kv.view(it.full_attention[0].arrays(), 0, it.computed) for it in (state, other)]
        for half in (slice(3), slice(3, 6)):
            found, expected = (mx.dequantize(*map(mx.contiguous, it[half]), bits=bits).flatten() for it in stored)
            assert errors(found, expected) < (0.08 if bits == 4 else 0.03)


@pytest.mark.parametrize(
    ("family", "form", "keys"),
    [("qwen3_5_moe", "mixed", None), ("llama", "bfloat16", ["self_attn.v_proj", "mlp.up_proj"])],
)
def test_an_adapter_gives_its_plain_logits(driver, family, form, keys):
    forward, new_state = tuned(driver, with_adapter(build(family, form), 2, keys))
    state, tokens = new_state(), text(76, seed=1)
    logits = mx.concatenate([step(forward, (state, tokens[state.computed :][:chunk]))[0] for chunk in (70, 1, 5)])
    assert_near(logits, plain_logits(with_adapter(reference.__wrapped__(family, form), 2, keys), tokens))
    assert errors(logits, plain_logits(reference(family, form), tokens)).mean() > 2 * MEAN_ERROR


def test_an_adapter_whose_copy_has_no_room_is_declined(driver):
    model = with_adapter(build("llama"), keys=["self_attn.o_proj"])
    needed = 2 * 16 * sum(model.layers[1].self_attn.o_proj.linear.weight.shape)
    with pytest.raises(UnsupportedError, match="no room"):
        TunedForward(model, Layout(model), partial(CudaProgram, driver=driver), needed - 1)
    assert TunedForward(model, Layout(model), partial(CudaProgram, driver=driver), needed).steps == "fast"


def test_every_mxfp4_code_is_read_exactly(driver):
    decoder = describe(build("gpt_oss", "mxfp4"))
    table, ids = decoder.embedding, mx.arange(VOCABULARY, dtype=mx.uint32)
    assert set((table.weight & 15).flatten().tolist()) >= set(range(16)) - {8}  # Minus zero may be missing.
    expected = mx.dequantize(table.weight, table.scales, mode="mxfp4")
    assert mx.array_equal(CudaProgram(decoder, driver).embed(ids, table), expected)


def test_a_prompt_skips_the_layers_after_the_last_that_keeps_state(driver):
    forward, new_state = tuned(driver, build("gemma4_text:shared", "8-bit"))
    state, tokens, run = new_state(), text(9, seed=3), []
    forward(Batch(mx.array(tokens[:8]), [Row(state, 8)], state_only=True), lambda layer, _, x: run.append(layer) or x)
    state.commit(8)
    assert run == [0, 1]
    expected = plain_logits(reference("gemma4_text:shared", "8-bit"), tokens)[8:]
    assert_near(step(forward, (state, tokens[8:]))[0], expected)


def test_what_lies_past_a_sequences_end_is_never_read(driver):
    forward, new_state = tuned(driver, build("llama"))
    state, tokens = new_state(), text(31, seed=3)
    step(forward, (state, tokens[:30]))
    for layer in state.caches():
        layer.keys[:, :, 30:] = layer.values[:, :, 30:] = mx.nan
    [logits] = step(forward, (state, tokens[30:]))
    assert_near(logits, plain_logits(reference("llama", "bfloat16"), tokens)[30:])


def test_a_snapshot_is_not_changed_by_the_steps_after_it(driver):
    forward, new_state = tuned(driver, build("qwen3_5", "4-bit"))
    state = new_state()
    step(forward, (state, text(5, seed=4)))
    state.snapshot()
    [first] = step(forward, (state, [1, 2]))
    for _ in range(2):
        state.resume(5, state.snapshots[5])
        assert mx.array_equal(step(forward, (state, [1, 2]))[0], first)


def test_embeddings_do_as_their_ids_would(driver):
    forward, new_state = tuned(driver, build("qwen3", "4-bit"))
    plain, ids = reference("qwen3", "4-bit").model, text(3, seed=5)
    output = forward(Batch(plain.embed_tokens(mx.array(ids)), [Row(new_state(), 3)]))
    assert mx.array_equal(output.logits, step(forward, (new_state(), ids))[0])
    assert_near(output.hidden, plain(mx.array([ids]))[0])


def test_an_images_positions_turn_as_in_mlx_lms_model(driver):
    plain = reference("qwen3_5", "4-bit")
    embeddings, grid = (
        plain.model.embed_tokens(mx.array(text(12, seed=8))),
        np.arange(36, dtype=np.int32).reshape(12, 3),
    )

    def logits(forward, new_state, grid):
        state = new_state()
        image = forward(Batch(embeddings, [Row(state, 12, grid=grid)])).logits
        mx.eval(image)
        state.commit(12)
        return mx.concatenate([image, forward(Batch(mx.array([1]), [Row(state, 1, shift=30)])).logits])

    grid = grid * np.array([0, 5, -3], np.int32) + 200
    expected = logits(PlainForward(plain), Layout(plain).new_state, grid)
    assert_near(logits(*tuned(driver, build("qwen3_5", "4-bit")), grid), expected)
    swapped = logits(PlainForward(plain), Layout(plain).new_state, grid[:, [0, 2, 1]])
    assert errors(swapped, expected).mean() > MEAN_ERROR


@gpu_only
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe"])
def test_steps_queued_ahead_of_the_host_see_each_others_tokens(driver, family):
    forward, new_state = tuned(driver, build(family, "4-bit"))

    def reply(evaluate):
        rows, drawn = [Row(new_state(), 1) for _ in range(3)], [mx.array([1, 2, 3])]
        for _ in range(300):
            drawn.append((forward(Batch(drawn[-1], rows)).logits.argmax(axis=-1) + len(drawn)) % VOCABULARY)
            evaluate(drawn[-1])
            for row in rows:
                row.state.commit(1)
        return mx.stack(drawn).tolist()

    assert reply(mx.async_eval) == reply(lambda tokens: (mx.eval(tokens), mx.synchronize()))


RULES = [
    {"temperature": 0},
    {},
    {"temperature": 0.6, "top_k": 20},
    {"temperature": 4, "top_k": 7, "top_p": 0.6},
    {"temperature": 3, "top_k": 1500, "top_p": 0.9},
    {"temperature": 2, "top_p": 0.7},
    {"temperature": 2, "top_p": 1e-9},
    {"temperature": 5, "min_p": 0.6},
    {"temperature": 0.01, "top_k": 10**6},
]


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float32])
@pytest.mark.parametrize("vocabulary", [50, 248_320 if ON_GPU else 3001])
def test_the_kernel_draws_the_tokens_that_the_host_does(driver, dtype, vocabulary):
    samplings = [Sampling(seed=seed, **rules) for seed in range(20 if ON_GPU else 4) for rules in RULES]
    logits = 3 * mx.random.normal((len(samplings), vocabulary), key=mx.random.key(0))
    logits[1::4] -= 20  # All below zero.
    logits[2::4, ::3] = -mx.inf  # As under a grammar.
    logits[3::4] = logits[3::4].round()  # Many tie.
    arguments = logits.astype(dtype), samplings, range(len(samplings))
    assert Sampler(driver)(*arguments).tolist() == sample_on_host(*arguments).tolist()


def test_logits_that_are_not_numbers_still_give_a_token_of_the_vocabulary(driver):
    logits = mx.array([[mx.nan] * 9, [-mx.nan] * 9, [-mx.inf] * 9, [mx.inf] * 9])
    assert max(Sampler(driver)(logits, [Sampling(seed=0, top_k=3, top_p=0.5)] * 4, range(4)).tolist()) < 9


FAULT = """
import pathlib, sys, mlx.core as mx
from lungfish.engine.backends.cuda.driver import Driver
from lungfish.engine.backends.cuda.launches import Launch
driver = Driver(pathlib.Path(sys.argv[1]))
with driver.in_order():
    driver.run(Launch(driver.compiler.kernel("copy", IN_PLACE=True), [None] * 3, [8, 0], (1, 1, 1), 32), [0, 0, 0])
while True:
    driver.raise_errors()
"""


@gpu_only
def test_a_kernels_fault_is_raised(tmp_path):
    ended = subprocess.run([sys.executable, "-c", FAULT, tmp_path], capture_output=True, text=True, timeout=60)
    assert "failed: an illegal memory access" in ended.stderr


def test_weights_are_read_as_mlx_reads_them_and_held_once(driver, monkeypatch):
    monkeypatch.setattr(weights, "PIECE_BYTES", 1000)
    folder = quantised_model("qwen3_5_moe")
    expected = dict(tree_flatten(load_model(folder)[0].parameters()))
    gc.collect()
    before = mx.get_active_memory()
    with patches.noting_files() as stored:
        model, _ = load_model(folder, lazy=True)
    model.model.norm.weight = model.model.norm.weight + 1  # As mlx-lm does to an unconverted model.
    expected["language_model.model.norm.weight"] += 1
    weights.read_weights(model, stored, driver)
    found = dict(tree_flatten(model.parameters()))
    assert not {id(source.array) for source in stored} & set(map(id, found.values()))
    assert found.keys() == expected.keys()
    assert all(mx.array_equal(found[name], expected[name]) for name in found)
    mx.synchronize()
    assert mx.get_active_memory() - before < 1.5 * sum(array.nbytes for array in found.values())


def test_attention_over_quantised_kv_gives_nearly_the_plain_result():
    queries, keys, values = mx.random.normal((3, 1, 2, 40, 64), key=mx.random.key(0))
    cache = QuantizedKVCache(64, 8)
    found = generic.attend(queries, *cache.update_and_fetch(keys, values), cache, 0.125, "causal")
    assert mx.allclose(
        found, base.scaled_dot_product_attention(queries, keys, values, None, 0.125, "causal"), atol=0.05
    )


def test_mlxs_delta_rule_agrees_with_mlx_lms_loop():
    mx.random.seed(0)
    q, k = (mx.random.normal((2, 2, 9, 2, 128)) / 128**0.5).astype(mx.bfloat16)
    v, (g, beta) = mx.random.normal((2, 9, 4, 128), mx.bfloat16), mx.random.uniform(shape=(2, 2, 9, 4))
    arguments = q, k, v, g, beta.astype(mx.bfloat16), mx.random.normal((2, 4, 128, 128))
    for ours, theirs in zip(generic.delta_rule(*arguments), patches.PLAIN_DELTA_RULE(*arguments), strict=True):
        assert ours.dtype == theirs.dtype
        assert mx.allclose(ours, theirs, atol=0.05)


def test_a_damaged_kernel_file_is_compiled_again(driver, tmp_path):
    def cubin():
        return type(driver.compiler)(tmp_path, 90).kernel("send").cubin.result()

    size = len(cubin())
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:100])
    assert len(cubin()) == size


def in_mxfp8(model):
    nn.quantize(model, mode="mxfp8")
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: with_adapter(build("qwen2"), keys=["lm_head"]), "outside the layers"),
        (lambda: reference("qwen3", "bfloat16"), "neither bfloat16"),
        (lambda: in_mxfp8(build("qwen3")), "mxfp8"),
        (lambda: build("llama", head_dim=80), "heads of 80"),
        (lambda: build("qwen3_5", linear_key_head_dim=192), "heads of 192"),
    ],
    ids=["adapted head", "float32", "mxfp8", "head size", "delta head size"],
)
def test_a_model_that_the_kernels_do_not_know_is_declined(driver, make, reason):
    with pytest.raises(UnsupportedError, match=reason):
        tuned(driver, make())


@gpu_only
@pytest.mark.parametrize("source", ["head", "model"])
def test_an_engine_that_drafts_ahead_gives_the_replies_of_single_steps(source, tmp_path):
    shape = LIFELIKE["qwen3_5_moe"] | {"linear_value_head_dim": 128}
    model = quantised_model("qwen3_5_moe", group_size=64, dtype="bfloat16", **shape)
    device = CudaBackend(Settings(model=ModelSpec(name="tiny", path=model), home=tmp_path))
    drafter = head_apart(model) if source == "head" else lifelike_model("qwen3")
    grammar = Constraints(grammar="start: /[a-d]+/")

    def backend(pipelined=True):
        return device

    def replies(speculation):
        driver = EngineDriver(
            model, backend=backend, draft=drafter, speculation=speculation, lease=99, snapshots=(256,)
        )
        assert driver.loaded.forward.ragged
        assert driver.loaded.drafter.forward.drafting
        # One at a time, since the parts of attention, and so its rounding, follow the batch.
        for rules in ({}, {"constraints": grammar}, {"presence_penalty": 0.5}):
            driver.generate(text(150, seed=1), 200, stop=(0,), temperature=8.0, **rules)
        return list(driver.replies.values())

    with always_drafting():
        plain, guessed = replies(False), replies(True)
    assert [reply.tokens for reply in guessed] == [reply.tokens for reply in plain]
    assert all(0 < reply.accepted < reply.drafted for reply in guessed)
