"""The verdicts of `lungfish selftest`, its reference, and what its report hides."""

import getpass
import math
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model

from lungfish import macos
from lungfish.cli.flags import Commas, Flags
from lungfish.engine import reference
from lungfish.memory.ceiling import mac_ceiling
from lungfish.messages.selftest import Compare, Expected, Peak, Reply, Speed
from lungfish.selftest import verdicts
from lungfish.selftest.report import anonymous, facts
from lungfish.selftest.trials import Resumed
from lungfish.selftest.verdicts import Tolerance
from lungfish.settings import ModelSpec, Settings
from tests.support.engine import PlainBackend, TunedBackend, text
from tests.support.mac import GIB, pretend_mac
from tests.support.models import tiny_model
from tests.support.selftest import half_precision_model

MIB = 2**20
LENGTH = 20
PROMPT = tuple(range(100))
DENSE, EXPERTS = Tolerance(0.1, 1.0), Tolerance(0.1, math.inf)


def scores(errors):
    """Token 0 is the likeliest."""
    return tuple({0: -1 - error, 1: -2 - error} for error in errors)


def reply(errors=(0,) * LENGTH, **changes):
    fields = {"prompt": PROMPT, "allowed": {0, 1}, "tokens": (0,) * len(errors), "scores": scores(errors)}
    return Reply(**fields | changes)


RIGHT = Expected(exact=reply().scores, rounded=reply().scores)


def logits_pass(found, tolerance, expected=RIGHT):
    return verdicts.logits({"alone": (found, expected)}, tolerance).passed


@pytest.mark.parametrize(
    ("errors", "dense", "experts"),
    [
        ([0.09] * LENGTH, True, True),
        ([0.11] * LENGTH, False, False),
        ([0] * 19 + [2], False, True),
        ([0] * 12 + [2] * 8, False, True),
        ([0] * 8 + [2] * 12, False, False),
        ([0] * 19 + [math.nan], False, False),
    ],
)
def test_only_a_model_with_experts_is_excused_a_few_tokens_that_are_far_off(errors, dense, experts):
    assert (logits_pass(reply(errors), DENSE), logits_pass(reply(errors), EXPERTS)) == (dense, experts)


def test_one_wrong_reply_fails_the_logits():
    assert not verdicts.logits({"alone": (reply(), RIGHT), "batch": (reply([1] * LENGTH), RIGHT)}, DENSE).passed


def test_a_token_that_was_not_the_likeliest_fails_the_logits():
    assert not logits_pass(reply(tokens=(0,) * 19 + (1,)), DENSE)
    assert logits_pass(reply(tokens=(1,) * LENGTH, allowed={1}), DENSE)


def test_a_reference_that_is_not_finite_excuses_nothing():
    broken = Expected(exact=RIGHT.exact, rounded=scores([math.nan] * LENGTH))
    assert not logits_pass(reply([5] * LENGTH), Tolerance.of([broken], experts=True), broken)


def test_a_warm_reply_must_come_from_the_cache_and_agree_with_the_cold_one():
    assert verdicts.warm(reply(cached=99), RIGHT, reply(), DENSE).passed
    assert not verdicts.warm(reply(cached=0), RIGHT, reply(), DENSE).passed
    assert not verdicts.warm(reply(cached=99), RIGHT, reply(cached=99), DENSE).passed
    assert not verdicts.warm(reply(cached=99), RIGHT, reply([0.5] * LENGTH), DENSE).passed


def test_a_warm_reply_that_parts_from_the_cold_one_at_a_near_tie_is_held_to_mlx_lm():
    cold = reply([0, 0] + [9] * 18, tokens=(0, 1) + (0,) * 18)
    assert verdicts.warm(reply(cached=99), RIGHT, cold, DENSE).passed
    assert not verdicts.warm(reply([0, 0] + [9] * 18, cached=99), RIGHT, cold, EXPERTS).passed


def test_a_resume_must_have_happened_and_is_judged_by_the_new_runners_tokens():
    good = Resumed(reply(), first=14, resumes=1, from_disk=99, pause=1)
    assert verdicts.resume(good, RIGHT, EXPERTS).passed
    for change in ({"resumes": 0}, {"first": LENGTH}, {"reply": reply([0] * 14 + [0.5] * 6)}):
        assert not verdicts.resume(replace(good, **change), RIGHT, EXPERTS).passed


@pytest.mark.parametrize(("measured", "passed"), [(5100, True), (6010, True), (6100, False), (4200, False)])
def test_an_estimate_of_memory_may_be_neither_low_nor_far_too_high(measured, passed):
    peak = Peak(idle=5000 * MIB, measured=measured * MIB, predicted=6000 * MIB, precision="half")
    assert verdicts.memory(peak).passed == passed


@pytest.mark.parametrize(("prefill", "decode", "passed"), [(400, 45, True), (400, 35, False), (200, 60, False)])
def test_the_server_must_keep_up_with_mlx_lm(prefill, decode, passed):
    ours, theirs = Speed(prompt=1000, prefill=prefill, decode=decode), Speed(prompt=256, prefill=500, decode=50)
    assert verdicts.speed(ours, theirs).passed == passed


@pytest.mark.parametrize(("decode", "passed"), [(25, True), (10, False)])
def test_a_busy_machine_excuses_some_slowness(decode, passed):
    ours, theirs = Speed(prompt=9, prefill=9, decode=decode, busy=True), Speed(prompt=0, prefill=None, decode=50)
    assert verdicts.speed(ours, theirs).passed == passed


def test_no_actor_may_die_but_the_runner_that_is_killed():
    assert verdicts.server({"runner": 1, "front": 0}, "").passed
    assert not verdicts.server({"runner": 2, "front": 0}, "").passed
    assert not verdicts.server({"runner": 1, "front": 1}, "").passed


def stepped_reply(model, prompt, **options):
    """By mlx-lm's loop, whose chunks and single tokens round otherwise than the reference's one pass."""
    seen = []

    def note(_, logits):
        seen.append(np.array(logits[0].astype(mx.float32)))
        return logits

    steps = generate_step(mx.array(prompt), model, max_tokens=24, logits_processors=[note], **options)
    tokens = [token for token, _ in steps]
    rows = [row - np.logaddexp.reduce(row) for row in seen[: len(tokens)]]
    found = [
        {int(at): float(row[at]) for at in [token, *row.argsort()[-20:]]}
        for token, row in zip(tokens, rows, strict=True)
    ]
    return Reply(prompt=prompt, allowed=(), tokens=tokens, scores=found)


@pytest.fixture
def compare(tmp_path, monkeypatch):
    monkeypatch.setattr(reference, "_RUN_TOKENS", 2)
    pool = mx.set_cache_limit(0)

    def ask(folder, replies, precision="half", **spec):
        settings = Settings(model=ModelSpec(name="m", path=folder, **spec), home=tmp_path)
        question = Compare(settings=settings, replies=replies, precision=precision, prompt=[65])
        return reference.compare(question, PlainBackend())

    yield ask
    mx.set_cache_limit(pool)


def test_the_exact_scores_are_those_of_the_model_in_float32(tmp_path, compare):
    """Gemma adds 1 to its norms' weights, which would round before they meet an activation."""
    folder = half_precision_model(tmp_path / "model", "gemma3_text")
    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    wide = stepped_reply(model, text(40))
    [expected] = compare(folder, [wide], "float32").expected
    assert logits_pass(wide, Tolerance(1e-3, 1e-3), expected)


def test_the_integer_kernels_pass_only_by_the_rounding_of_inputs(tmp_path, compare):
    folder = half_precision_model(tmp_path / "model", "qwen3_5")
    model, _ = load_model(folder)
    TunedBackend().tune(model, 0)
    right = stepped_reply(model, text(40))
    for precision, passed in (("int8", True), ("float32", False)):
        found = compare(folder, [right], precision)
        assert logits_pass(right, Tolerance.of(found.expected, found.experts), found.expected[0]) == passed


@pytest.mark.parametrize(("kind", "kv_bits"), [("qwen3_5_moe", 16), ("qwen3_5", 4)])
def test_real_rounding_passes_and_lost_context_or_a_wrong_rope_fails(kind, kv_bits, tmp_path, compare):
    folder, prompt = half_precision_model(tmp_path / "model", kind), text(40)
    model, _ = load_model(folder)
    options = {"kv_bits": kv_bits, "kv_group_size": 32, "quantized_kv_start": 0} if kv_bits < 16 else {}
    right = stepped_reply(model, prompt, prefill_step_size=7, **options)
    lost = stepped_reply(model, prompt[:20], **options).model_copy(update={"prompt": tuple(prompt)})
    attention = model.layers[-1].self_attn
    attention.rope = lambda x, rope=attention.rope, offset=0: rope(x, offset=2 * offset)
    replies = (right, lost, stepped_reply(model, prompt, **options))

    found = compare(folder, replies, kv_bits=kv_bits)
    tolerance = Tolerance.of(found.expected, found.experts)
    passed = [logits_pass(each, tolerance, it) for each, it in zip(replies, found.expected, strict=True)]
    assert passed == [True, False, False]


@pytest.mark.parametrize(
    ("said", "shown"),
    [
        ("Cannot load /m/my model/config.json.", "Cannot load <model>/config.json."),
        ("No such file: '/Volumes/Ann Lee/a b/c.py', at 3 tok/s", "No such file: '<path>', at 3 tok/s"),
        (f"dlopen({Path.home()}/secret plans/x.so) failed.", "dlopen(<path>) failed."),
        (f"{getpass.getuser()}_model is not {getpass.getuser()}s", f"<user>_model is not {getpass.getuser()}s"),
        ("key s3cret and/or 1/2", "key <key> and/or 1/2"),
    ],
)
def test_a_report_has_no_path_key_or_user_name(said, shown):
    assert anonymous(said, {"/m/my model": "<model>", "s3cret": "<key>"}) == shown


def test_a_macs_report_has_what_its_memory_rules_go_by(monkeypatch):
    pretend_mac(monkeypatch, "8 GB, swapping").wired_limit_mb = 6144
    ceiling = mac_ceiling(macos.read_memory(), None, 6 * GIB)
    assert facts(ModelSpec(name="m", path=tiny_model()), ceiling)["memory"] == (
        "the GPU's working set allows 6.0 GiB, and 117.5 MiB of it is free; pressure warning; free 90.2 MiB, "
        "file-backed 759.8 MiB, anonymous 1.6 GiB, purgeable 86.8 MiB, wired 2.1 GiB; iogpu.wired_limit_mb=6144"
    )


def test_every_kind_of_flag_reaches_a_server_through_its_variable(tmp_path, monkeypatch):
    flags = Flags(home=tmp_path, speculation=False, memory_budget=10**9, heartbeat=2.5, workers=Commas(("a:1", "b:2")))
    for name, value in flags.variables().items():
        monkeypatch.setenv(name, value)
    assert Flags.parse([]) == flags
