"""Several prompts and choices, and a prompt's log-probabilities, from a real server and beside mlx-lm's."""

import functools
import random

import mlx.core as mx
import openai
import pytest
from mlx_lm.utils import load_model

from tests.support.http import CHAT, COMPLETIONS
from tests.support.models import EOS, tiny_model
from tests.support.server import Server
from tests.support.streams import background, computed

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

CONTEXT = 4096
SCORED = {"model": "any", "echo": True, "logprobs": 2, "temperature": 0}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = "--context", CONTEXT, "--max-running-requests", 4, "--max-queued-requests", 2
    with Server(tiny_model(), *flags, home=tmp_path_factory.mktemp("home"), gated=True) as server:
        yield server


@pytest.fixture(scope="module")
def gpt(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def text(length):
    return "".join(random.Random(length).choices("abcdefgh ", k=length))


@functools.cache
def reference():
    return load_model(tiny_model())[0]


def assert_scored_as_by_mlx_lm(choice):
    tokens, logprobs = mx.array(list(choice.text.encode())), choice.logprobs
    logits = reference()(tokens[None, :-1])[0]
    expected = logits - mx.logsumexp(logits, axis=1, keepdims=True)
    chosen = mx.take_along_axis(expected, tokens[1:, None], axis=1).flatten().tolist()
    assert (logprobs.tokens, logprobs.text_offset) == (list(choice.text), list(range(len(tokens))))
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
    assert logprobs.token_logprobs[1:] == pytest.approx(chosen, abs=2e-3)
    best = [max(top.values()) for top in logprobs.top_logprobs[1:]]
    assert best == pytest.approx(expected.max(axis=1).tolist(), abs=2e-3)


def prefilled(server):
    return server.status()["counters"]["prefill_tokens"]


def test_more_prompts_than_the_queue_holds_are_answered_in_order(gpt):
    prompts, asked = [text(length) for length in range(20, 8, -1)], {"model": "any", "temperature": 0, "max_tokens": 5}
    answer = gpt.completions.create(prompt=prompts, **asked)
    alone = [gpt.completions.create(prompt=prompt, **asked).choices[0].text for prompt in prompts]
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(alone))
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (sum(map(len, prompts)), 5 * len(prompts))


def test_a_prompts_choices_have_consecutive_seeds_and_compute_it_once(server, gpt):
    prompts, asked, before = [text(400), text(150)], {"model": "any", "temperature": 1.5}, prefilled(server)
    answer = gpt.completions.create(prompt=prompts, n=3, seed=7, **asked)
    assert prefilled(server) - before <= answer.usage.prompt_tokens == 550
    alone = [gpt.completions.create(prompt=it, seed=seed, **asked) for it in prompts for seed in (7, 8, 9)]
    assert [choice.text for choice in answer.choices] == [it.choices[0].text for it in alone]
    assert len({choice.text for choice in gpt.completions.create(prompt="a", n=3, **asked).choices}) == 3


def test_chat_choices_are_the_same_streamed_and_whole(server, gpt):
    asked = {"model": "any", "messages": [{"role": "user", "content": text(300)}], "n": 3, "seed": 1, "max_tokens": 9}
    before = prefilled(server)
    with gpt.chat.completions.stream(stream_options={"include_usage": True}, stop="~~", **asked) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot
    assert prefilled(server) - before < 400
    whole = gpt.chat.completions.create(**asked)
    replies = [(it.index, it.message.role, it.message.content, it.finish_reason) for it in whole.choices]
    assert [(it.index, it.message.role, it.message.content, it.finish_reason) for it in streamed.choices] == replies
    assert len({content for _, _, content, _ in replies}) == 3
    assert len({chunk.id for chunk in chunks}) == 1
    assert [chunk.usage.completion_tokens for chunk in chunks if chunk.usage] == [whole.usage.completion_tokens] == [27]


def test_one_bad_prompt_refuses_the_request_before_any_header_and_is_named(server):
    def refusal(**fields):
        response = server.http.post(COMPLETIONS, json={"stream": True} | fields)
        return response.status_code, response.json()["error"]["param"]

    assert refusal(prompt=["a", "b", text(CONTEXT)]) == (400, "prompt.2")
    assert refusal(prompt=[[1], [10**6]]) == (400, "prompt.1")
    assert refusal(prompt=["a", ""]) == (400, "prompt.1")
    assert refusal(prompt="a", suffix="z", n=2) == (400, "suffix")
    assert refusal(prompt=text(4000), echo=True, logprobs=20, n=7) == (400, "echo")


def test_a_client_that_leaves_ends_every_choice(server):
    body = {"messages": [{"role": "user", "content": "Hi"}], "n": 8, "stream": True}
    with server.gate(reply=3):
        with server.http.stream("POST", CHAT, json=body):
            server.wait_for(lambda status: status["running"] == 2)
        server.wait_for(lambda status: not status["requests"])


def test_a_prompt_is_scored_as_by_mlx_lm_also_when_the_cache_holds_it(gpt):
    prompt = text(700)
    gpt.completions.create(model="any", prompt=prompt)
    assert gpt.completions.create(model="any", prompt=prompt).usage.prompt_tokens_details.cached_tokens
    # As lm-evaluation-harness asks.
    answer = gpt.completions.create(prompt=[list(prompt.encode()), [97], [97, 98]], max_tokens=1, n=2, **SCORED)
    assert [choice.text[:-1] for choice in answer.choices] == [prompt, prompt, "a", "a", "ab", "ab"]
    for choice in answer.choices:
        assert_scored_as_by_mlx_lm(choice)


def test_an_echo_needs_no_reply(gpt):
    answer = gpt.completions.create(prompt="Once upon", max_tokens=0, **SCORED)
    [choice] = answer.choices
    assert (choice.text, choice.finish_reason, answer.usage.completion_tokens) == ("Once upon", "length", 0)
    assert_scored_as_by_mlx_lm(choice)


def test_after_an_echo_a_stop_token_has_its_score_too(gpt):
    [choice] = gpt.completions.create(prompt="ab", max_tokens=1, logit_bias={EOS: 100}, **SCORED).choices
    assert (choice.text, choice.logprobs.tokens) == ("ab", ["a", "b", "<|im_end|>"])


def test_a_streamed_echo_joins_to_the_whole_one_and_offsets_count_characters(gpt):
    asked = {"prompt": "é🐟!", "max_tokens": 2, **SCORED}
    [whole] = gpt.completions.create(**asked).choices
    chunks = [chunk.choices[0] for chunk in gpt.completions.create(stream=True, **asked)]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert whole.logprobs.text_offset == [0, 0, 1, 1, 1, 1, 2, 3, 4]
    for name, values in whole.logprobs:
        assert [value for chunk in chunks if chunk.logprobs for value in getattr(chunk.logprobs, name)] == values


@pytest.mark.parametrize(("role", "length"), [("runner", 900), ("scheduler", 901)])
def test_scoring_goes_on_after_a_kill(server, gpt, role, length):
    with server.gate(computed=600):
        future = background(functools.partial(gpt.completions.create, prompt=text(length), max_tokens=2, **SCORED))
        server.wait_for(computed(600))
        server.signal(role)
    assert_scored_as_by_mlx_lm(future.result().choices[0])
