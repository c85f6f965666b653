"""Admission and a real engine, against mlx-vlm."""

from functools import cache

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lungfish.api.openai.request import ChatBody
from lungfish.cache.chain import Chain
from lungfish.chat.admitter import Admitter
from lungfish.engine.forward.batch import Batch, Row
from lungfish.images.families import MOST_TOKENS, Gemma, Idefics, Qwen
from lungfish.messages.admission import Admit
from lungfish.messages.footprint import Capacity
from lungfish.messages.runner import DropShared, Halted, Keep, Release
from lungfish.settings import SamplingWishes
from lungfish.tokens import unpack
from tests.support.drafters import always_drafting, head_apart, near_copy
from tests.support.engine import Driver, MlxOpsBackend, PlainBackend, TunedBackend, live_bytes, prepared, text
from tests.support.vision import encoded, mlx_vlm_greedy, picture, vision_model

PICTURES = [picture(1, (72, 40)), picture(2, (30, 50))]
WORDS = ["Here is the first of two, after enough words to fill a window: ", " and ", ". What differs?"]
LENGTH = 10
WAYS = [
    ("qwen3_5", PlainBackend),
    ("qwen3_5", TunedBackend),
    ("qwen3_5_moe", MlxOpsBackend),
    ("gemma4", PlainBackend),
    ("gemma4-mutual", PlainBackend),
    ("idefics3", TunedBackend),
    ("gemma4", TunedBackend),
    ("gemma4-mutual", TunedBackend),
]


def content(images):
    words = [{"type": "text", "text": it} for it in WORDS]
    return [words[0], images[0], words[1], images[1], words[2]]


@cache
def reference(kind):
    messages = [{"role": "user", "content": content([{"type": "image"}] * 2)}]
    return mlx_vlm_greedy(vision_model(kind), messages, PICTURES, LENGTH)


def job_for(loaded, pictures=PICTURES):
    parts = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(it)}"}} for it in pictures]
    prompt = ChatBody.parse({"messages": [{"role": "user", "content": content(parts)}]}).request().prompt
    capacity = Capacity(context=4096, max_running=1, budget=2**40, footprint=loaded.footprint)
    settings = {"max_tokens": LENGTH, "sampling": SamplingWishes(temperature=0), "seed": 0, "logprobs": 0}
    admit = Admit(id="r", model=loaded.spec, capacity=capacity, prompt=prompt, **settings)
    return Admitter(loaded.spec).answer(admit).job.model_copy(update={"stop_tokens": frozenset()})


def assert_as_reference(reply, kind, skipped=0):
    tokens, scores = zip(*reference(kind)[1], strict=True)
    assert isinstance(reply.end, Halted), reply.end
    assert reply.tokens == list(tokens)
    assert [it.chosen for it in reply.logprobs] == pytest.approx(scores[skipped:], abs=2e-4)


@pytest.mark.parametrize(("kind", "backend"), WAYS)
@pytest.mark.parametrize("chunk", [7, 512])
def test_a_reply_about_images_is_mlx_vlms_in_any_chunks_and_beside_text(kind, backend, chunk):
    driver = Driver(vision_model(kind), backend=backend, chunk=chunk, speculation=True)
    alone = driver.generate(text(40), 50, stop=())
    beside, job = driver.start(text(40), 50, stop=()), job_for(driver.loaded)
    assert unpack(job.prompt) == reference(kind)[0]
    reply = driver.start_job(job)
    driver.finish()
    assert_as_reference(reply, kind)
    assert beside.tokens == alone


@pytest.mark.parametrize(("kind", "backend", "drafter"), [(*WAYS[1], head_apart), (*WAYS[4], near_copy)])
def test_a_reply_about_images_is_the_same_with_a_drafter(kind, backend, drafter):
    driver = Driver(vision_model(kind), backend=backend, speculation=True, draft=drafter(vision_model(kind)))
    reply = driver.start_job(job_for(driver.loaded))
    with always_drafting():
        driver.finish()
    assert_as_reference(reply, kind)
    assert reply.drafted


@pytest.mark.parametrize(("kind", "backend"), WAYS[1::2])
def test_a_reply_goes_on_from_the_state_after_an_image_without_its_file(kind, backend):
    job = job_for(Driver(vision_model(kind), backend=backend).loaded)
    first, chain = job.images[0], Chain(job.keyed_prompt())
    driver = Driver(vision_model(kind), backend=backend, snapshots=(first.end,))
    cold, checkpoint = driver.start_job(job), chain.checkpoint(first.end)
    driver.finish()
    driver.engine.obey(Keep(attempt=cold.attempt, entries=(checkpoint,)))
    warm = driver.start_job(job.after(first.end), reply=cold.tokens[:4], restore=(checkpoint.key,))
    lost = driver.start_job(job.after(first.end), restore=("evicted",))
    driver.finish()
    assert_as_reference(warm, kind, skipped=4)
    assert lost.end.cause == "miss"


def test_streams_go_on_while_the_tower_works():
    driver = Driver(vision_model("idefics3"), chunk=512, lease=500, pipelined=False)
    job = job_for(driver.loaded)
    stream, reply = driver.start(text(5), 400, stop=()), driver.start_job(job)
    while reply.computed < job.images[0].start:
        driver.step()
    before = len(stream.tokens)
    while reply.computed == job.images[0].start and not reply.end:
        driver.step()
    assert len(stream.tokens) - before >= 2 * len(job.images[0].runs)  # A token for each block of each tile.


def test_an_image_sees_ahead_in_gemmas_windows_and_in_no_other_layer():
    """As transformers has it. mlx-vlm also opens the layers of full attention."""
    loaded = prepared(vision_model("gemma4-mutual"))
    rows = mx.random.normal((6, 64), key=mx.random.key(0)) / 8

    def first_token_after(layer, last_row):
        seen = {}

        def tap(number, _, stream):
            seen[number] = stream[0]
            return mx.concatenate([rows[:5], last_row[None]]) if number == layer - 1 else stream

        loaded.forward(Batch(rows, [Row(loaded.layout.new_state(), 6, mutual=True)]), tap)
        return seen[layer]

    window, full = (mx.allclose(*(first_token_after(it, row) for row in (rows[5], -rows[5]))) for it in (2, 3))
    assert (window.item(), full.item()) == (False, True)


def test_a_runner_tells_a_new_scheduler_the_keys_of_its_images_and_holds_the_tower_until_told():
    driver = Driver(vision_model("qwen3_5"))
    job = job_for(driver.loaded)
    reply = driver.start_job(job)
    driver.finish()
    driver.engine.connect(driver.hear)
    hello = driver.reports[-1]
    assert (hello.shared, hello.parked[0].tokens[: len(job.prompt)]) == ({"tower"}, job.keyed_prompt())
    driver.engine.obey(Release(attempt=reply.attempt, keep=()))
    held = live_bytes()
    driver.engine.obey(DropShared(names={"tower"}))
    assert held - mx.get_active_memory() >= driver.loaded.footprint.tower.weights


SIZES = st.tuples(*[st.integers(1, 60) | st.integers(1, 9000)] * 2)
REAL = {"vision_config": {"patch_size": 16, "spatial_merge_size": 2}, "text_config": {}, "scale_factor": 4}
REAL |= dict.fromkeys(
    ("image_token_id", "vision_start_token_id", "vision_end_token_id", "boi_token_id", "eoi_token_id"), 0
)


@given(SIZES)
def test_each_family_sizes_an_image_as_its_processor_would(size):
    from mlx_vlm.models.gemma4.processing_gemma4 import get_aspect_ratio_preserving_size
    from mlx_vlm.models.qwen3_vl.processing_qwen3_vl import Qwen3VLImageProcessor
    from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

    width, height = size
    bounds = {"shortest_edge": 65536, "longest_edge": 2**24}
    qwen = Qwen(REAL, {"size": bounds}).framing(width, height)
    assert 0 < qwen.run <= MOST_TOKENS
    assert max(qwen.size) <= 200 * min(qwen.size)
    if max(size) < 100 * min(size):
        theirs = Qwen3VLImageProcessor(size=bounds).num_image_tokens(height, width, max_pixels=MOST_TOKENS * 32**2)
        assert qwen.run == theirs
    assert Gemma(REAL, {}).framing(width, height).size[::-1] == get_aspect_ratio_preserving_size(
        height, width, 16, 2520, 3
    )
    smol = Idefics(REAL, {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}})
    shaped = np.broadcast_to(0, (3, height, width))
    assert smol.framing(width, height).size[::-1] == get_resize_output_image_size(shaped, 2048)


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma4", "idefics3"])
def test_slivers_and_specks_are_seen(kind):
    driver = Driver(vision_model(kind), chunk=512, lease=500)
    for sizes in ([(1, 1), (3000, 1)], [(3, 700), (65, 3)]):
        reply = driver.start_job(job_for(driver.loaded, [picture(0, size) for size in sizes]))
        driver.finish()
        assert len(reply.tokens) == LENGTH, reply.end
