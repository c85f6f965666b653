"""Admission and a real engine, against mlx-vlm."""

from functools import cache

import pytest

from lungfish.api.openai.request import ChatBody
from lungfish.cache.chain import Chain
from lungfish.chat.admitter import Admitter
from lungfish.messages.admission import Admit
from lungfish.messages.footprint import Capacity
from lungfish.messages.runner import Halted
from lungfish.settings import SamplingWishes
from lungfish.tokens import unpack
from tests.support.engine import Driver, MlxOpsBackend, PlainBackend, TunedBackend, prepared, text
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
