"""Every route of a real server, through the official SDKs where they reach, and its whole table of errors."""

import copy
import http.client
import json
import random
import re

import anthropic
import httpx
import openai
import pytest

from lungfish.api.body import MAX_BYTES, MAX_DEPTH
from lungfish.api.responses.codex import SUMMARY_ROOM
from tests.support.browser import browser, site
from tests.support.http import (
    CHAT,
    COMPLETIONS,
    COUNT,
    MESSAGES,
    REPLYING,
    RESPONSES,
    body_for,
    connect,
    error_of,
    frames,
)
from tests.support.models import EOS, tiny_model
from tests.support.server import PATIENCE, Server, wait_until

# The SDK marks its completions client as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

KEY = "test-key"
CONTEXT = 1024
POSTS = (*REPLYING, COUNT)
HELLO = [{"role": "user", "content": "Hello"}]
RENDERED = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
PROMPT_TOKENS = 3 + len("user\nHello\nassistant\n")
GREEDY = {"model": "any", "extra_body": {"temperature": 0}}


@pytest.fixture(scope="module")
def allowed_site():
    with site() as origin:
        yield origin


@pytest.fixture(scope="module")
def server(tmp_path_factory, allowed_site):
    allowed = ("--allow-origin", allowed_site, "--allow-origin", "vscode-webview://", "--allow-host", "box.internal")
    with Server(
        tiny_model(), "--context", CONTEXT, *allowed, home=tmp_path_factory.mktemp("home"), api_key=KEY
    ) as server:
        yield server


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def gpt(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def expected(gpt):
    text = gpt.completions.create(prompt=RENDERED, max_tokens=24, **GREEDY).choices[0].text
    assert len(text) == 24
    return text


def test_messages_streamed_and_whole_give_the_text_with_exact_usage(claude, expected):
    with claude.messages.stream(messages=HELLO, max_tokens=24, **GREEDY) as stream:
        streamed = stream.get_final_message()
    whole = claude.messages.create(messages=HELLO, max_tokens=24, **GREEDY)
    for message in (streamed, whole):
        assert (message.content[0].text, message.stop_reason, message.usage.output_tokens) == (
            expected,
            "max_tokens",
            24,
        )
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == PROMPT_TOKENS
    assert streamed.id != whole.id
    assert claude.messages.count_tokens(model="any", messages=HELLO).input_tokens == PROMPT_TOKENS


def test_chat_streamed_and_whole_give_the_text_with_exact_usage(gpt, expected):
    asked = {"messages": HELLO, "max_tokens": 24, **GREEDY}
    *chunks, last = gpt.chat.completions.create(stream=True, stream_options={"include_usage": True}, **asked)
    whole = gpt.chat.completions.create(**asked)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert whole.choices[0].message.content == expected
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason == "length"
    for usage in (last.usage, whole.usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == (PROMPT_TOKENS, 24)


def test_responses_streamed_and_whole_give_the_text_with_exact_usage(gpt, expected):
    asked = {"input": "Hello", "max_output_tokens": 24, **GREEDY}
    events = list(gpt.responses.create(stream=True, **asked))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == expected
    for response in (events[-1].response, gpt.responses.create(**asked)):
        assert (response.output_text, response.status, response.output[0].status) == (expected, *["incomplete"] * 2)
        assert (response.usage.input_tokens, response.usage.total_tokens) == (PROMPT_TOKENS, PROMPT_TOKENS + 24)


def test_a_completion_takes_token_ids_and_can_echo(gpt):
    by_ids = gpt.completions.create(prompt=list(b"Once"), **GREEDY).choices[0].text
    chunks = gpt.completions.create(prompt=["Once"], echo=True, stream=True, **GREEDY)
    assert len(by_ids) == 16
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Once" + by_ids


def test_a_stop_string_ends_the_reply_before_itself(claude, gpt, expected):
    stop = expected[9:13]
    message = claude.messages.create(messages=HELLO, max_tokens=500, stop_sequences=[stop], **GREEDY)
    chat = gpt.chat.completions.create(messages=HELLO, stop=stop, **GREEDY).choices[0]
    assert message.content[0].text == chat.message.content == expected[: expected.index(stop)]
    assert (message.stop_reason, message.stop_sequence, chat.finish_reason) == ("stop_sequence", stop, "stop")
    assert message.usage.output_tokens == expected.index(stop) + len(stop)


def test_a_stop_token_ends_the_turn_in_each_dialect(server):
    def answer(route):
        return server.http.post(route, json=body_for(route, logit_bias={EOS: 100})).json()

    assert (answer(MESSAGES)["stop_reason"], answer(RESPONSES)["status"]) == ("end_turn", "completed")
    assert answer(CHAT)["choices"][0]["finish_reason"] == answer(COMPLETIONS)["choices"][0]["finish_reason"] == "stop"


def test_a_seed_repeats_a_reply_and_no_seed_does_not(gpt):
    def text(**seed):
        return gpt.completions.create(model="any", prompt="a", max_tokens=32, temperature=2, **seed).choices[0].text

    assert text(seed=-7) == text(seed=-7) != text(seed=8)
    assert text() != text()


def test_logprobs_agree_across_the_dialects(gpt, expected):
    asked = {"messages": HELLO, "max_tokens": 6, "logprobs": True, "top_logprobs": 3, **GREEDY}
    chunks = [chunk.choices[0].logprobs for chunk in gpt.chat.completions.create(stream=True, **asked)]
    chat = [entry for logprobs in chunks if logprobs for entry in logprobs.content]
    completion = gpt.completions.create(prompt=RENDERED, max_tokens=6, logprobs=3, **GREEDY).choices[0].logprobs
    response = gpt.responses.create(input="Hello", max_output_tokens=6, top_logprobs=3, **GREEDY).output[0].content[0]
    assert [entry.token for entry in chat] == completion.tokens == list(expected[:6])
    assert [entry.logprob for entry in chat] == pytest.approx(completion.token_logprobs, abs=1e-3)
    assert [entry.logprob for entry in response.logprobs] == pytest.approx(completion.token_logprobs, abs=1e-3)
    assert all(len(entry.top_logprobs) == 3 and entry.top_logprobs[0].token == entry.token for entry in chat)
    assert completion.text_offset == list(range(6))


def test_reuse_shows_in_each_dialects_usage(server):
    text = "A prompt that is long enough to fill a block of the cache. " * 12
    first, chat, response = (
        server.http.post(route, json=body_for(route, text)).json() for route in (CHAT, CHAT, RESPONSES)
    )
    *_, delta, _ = frames(server.http.post(MESSAGES, json=body_for(MESSAGES, text, stream=True)).text)
    assert first["usage"]["prompt_tokens_details"]["cached_tokens"] < 256
    assert chat["usage"]["prompt_tokens_details"]["cached_tokens"] >= 512
    assert response["usage"]["input_tokens_details"]["cached_tokens"] >= 512
    assert delta["usage"]["cache_read_input_tokens"] >= 512
    counted = server.http.post(COUNT, json=body_for(COUNT, text)).json()["input_tokens"]
    assert sum(tokens for name, tokens in delta["usage"].items() if "input" in name) == counted


def test_a_stream_that_asks_is_told_of_prefill(server):
    chunks = frames(server.http.post(CHAT, json=body_for(CHAT, "p" * 900, stream=True, return_progress=True)).text)
    progress = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    assert progress[-1]["processed"] == 919
    assert all(each["cache"] <= each["processed"] <= each["total"] == 919 for each in progress)


def test_both_sdks_list_the_default_model_first(claude, gpt):
    first = claude.models.list().data[0]
    assert (first.id, first.max_input_tokens, first.lifecycle) == (str(tiny_model()), CONTEXT, "active")
    assert gpt.models.list().data[0].id == gpt.models.retrieve(first.id).id == first.id


def test_max_tokens_past_the_context_is_clamped(server):
    usage = server.http.post(CHAT, json=body_for(CHAT, "c" * 990, tokens=10**30)).json()["usage"]
    assert usage["total_tokens"] == CONTEXT


@pytest.mark.parametrize("route", POSTS)
def test_a_missing_or_wrong_key_comes_before_any_other_error(server, route):
    for headers in ({}, {"x-api-key": KEY[:-1]}, {"authorization": f"Basic {KEY}"}, {"x-api-key": b"\xe9"}):
        response = httpx.post(server.url + route, content=b"{", headers=headers, trust_env=False, verify=False)
        assert (response.status_code, error_of(response, route)["code"]) == (401, "invalid_api_key")


def test_only_health_and_the_dashboard_are_open_without_a_key(server):
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        assert [stranger.get(path).status_code for path in ("/health", "/")] == [200, 200]
        for path in ("/status", "/metrics", "/v1/models", "/api/hello"):
            assert (stranger.get(path).status_code, server.http.head(path).status_code) == (401, 200)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "elsewhere.example"}, 403),
        ({"host": "127.0.0.1.elsewhere.example:80"}, 403),
        ({"host": "[::1"}, 403),
        ({"origin": "https://elsewhere.example"}, 403),
        ({"origin": "http://localhost@elsewhere.example"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "[::1]:8686"}, 200),
        ({"host": "LocalHost:8686", "origin": "http://localhost:8686"}, 200),
        ({"host": "box.internal:8686", "origin": "vscode-webview://1a2b"}, 200),
        ({"host": "box.internal:8686", "origin": "http://box.internal:8686"}, 200),
        ({"host": "box.internal:8686", "origin": "http://box.internal:3000"}, 403),
        ({"host": "elsewhere.example", "origin": "http://elsewhere.example"}, 403),
        ({"host": "elsewhere.example", "origin": "vscode-webview://1a2b"}, 403),
    ],
)
def test_only_loopback_names_and_allowed_ones_are_taken_as_host_and_origin(server, headers, status):
    assert server.http.post(COUNT, json=body_for(COUNT), headers=headers).status_code == status


@pytest.mark.parametrize(("header", "value"), [("host", "other.internal"), ("origin", "app://obsidian.md")])
def test_a_foreign_host_or_origin_is_told_which_flag_lets_it_in(server, header, value):
    error = error_of(server.http.get("/v1/models", headers={header: value}), "")
    assert error["code"] == "foreign_host"
    assert re.search(f"'{value}'.*--allow-{header}", error["message"])


def test_a_preflight_needs_no_key_runs_no_route_and_keeps_its_connection(server):
    def preflight(origin, method="OPTIONS"):
        headers = {"origin": origin, "access-control-request-method": "GET"}
        return keyless.request(method, f"{server.url}/status", headers=headers)

    with httpx.Client(timeout=PATIENCE, trust_env=False, verify=False) as keyless:
        allowed, other = preflight("vscode-webview://1a2b"), preflight("http://localhost:1")
        assert preflight("vscode-webview://1a2b", "GET").status_code == 401
    assert allowed.extensions["network_stream"] is other.extensions["network_stream"]
    assert (allowed.status_code, allowed.content, allowed.headers["vary"]) == (204, b"", "Origin")
    assert allowed.headers["access-control-allow-origin"] == "vscode-webview://1a2b"
    assert (other.status_code, "access-control-allow-origin" in other.headers) == (403, False)


def test_a_page_on_an_allowed_origin_streams_a_reply_and_one_on_another_cannot(server, allowed_site, tmp_path):
    body = body_for(CHAT, stream=True, temperature=0)

    def call(origin, key):
        page.open(origin)
        wait_until(lambda: page.value("location.origin") == origin, "the page")
        headers = {"authorization": f"Bearer {key}", "content-type": "application/json", "x-stainless-lang": "js"}
        options = json.dumps({"method": "POST", "headers": headers, "body": json.dumps(body)})
        return page.value(f"""fetch("{server.url}{CHAT}", {options}).then(async (response) => {{
            let text = "";
            for await (const piece of response.body.pipeThrough(new TextDecoderStream())) text += piece;
            return [response.status, response.headers.has("request-id"), text];
        }}, (error) => error.name)""")

    def deltas(text):
        return "".join(choice["delta"].get("content") or "" for it in frames(text) for choice in it["choices"])

    with browser(tmp_path) as page, site() as other_site:
        status, has_id, text = call(allowed_site, KEY)
        assert (status, has_id) == (200, True)
        assert deltas(text) == deltas(server.http.post(CHAT, json=body).text) != ""
        assert call(allowed_site, "wrong")[0] == 401
        assert call(other_site, KEY) == "TypeError"
    assert server.logged("an origin needs --allow-origin to call")[-1]["origin"] == other_site


def test_a_wrong_route_or_method_is_an_error_in_json(server):
    assert error_of(server.http.post("/v1/moderations"), "")["code"] == "not_found"
    assert error_of(server.http.post("/v1/messages/batches"), MESSAGES)["type"] == "not_found_error"
    assert error_of(server.http.get(CHAT), CHAT)["code"] == "method_not_allowed"


@pytest.mark.parametrize("route", POSTS)
def test_a_body_past_a_limit_is_refused_as_too_large(server, route):
    for content in (b"x" * (MAX_BYTES + 1), b"[" * 100_000):
        response = server.http.post(route, content=content)
        assert (response.status_code, error_of(response, route)["code"]) == (413, "request_too_large")


def test_a_body_too_large_is_refused_before_it_is_sent_and_also_in_chunks(server):
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nx-api-key: {KEY}\r\nContent-Length: {10**12}\r\n\r\n"
    with connect(server.url, head.encode()) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert server.http.post(CHAT, content=(b" " * 2**20 for _ in range(33))).status_code == 413


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
def test_a_history_of_screenshots_may_pass_the_bodys_limit(server, route):
    url = "data:image/png;base64," + "A" * 2**23
    part = (
        {"type": "image_url", "image_url": {"url": url}} if route == CHAT else {"type": "input_image", "image_url": url}
    )
    history = [{"role": "user", "content": [part]}, {"role": "assistant", "content": "I see."}] * 5
    body = body_for(route) | {
        "messages" if route == CHAT else "input": [*history, {"role": "user", "content": "Go on."}]
    }
    assert server.http.post(route, json=body).status_code == 200


def test_the_deepest_body_that_is_allowed_crosses_the_links(server):
    deep = json.loads("[" * (MAX_DEPTH - 2) + "]" * (MAX_DEPTH - 2))
    assert server.http.post(CHAT, json=body_for(CHAT, chat_template_kwargs={"deep": deep})).status_code == 200


@pytest.mark.parametrize("route", POSTS)
def test_a_malformed_body_is_refused_with_the_name_of_its_field(server, route):
    prompt = {COMPLETIONS: "prompt", RESPONSES: "input"}.get(route, "messages")
    cases = [(b"", "body"), (b'{"a":', "body"), (b'{"a": "\xff"}', "body"), (b"[]", "body")]
    faults = [(prompt, []), (prompt, 7), (prompt, None), ("temperature", float("nan")), ("temperature", -1)]
    faults += [("top_p", 1.5), ("top_k", "many"), ("stream", "yes"), ("model", 7), ("seed", 0.5)]
    if route != COUNT:
        faults += [("max_output_tokens" if route == RESPONSES else "max_tokens", 0), ("logit_bias", {"999999": 1})]
    cases += [(json.dumps(body_for(route, stream=True) | {name: value}), name) for name, value in faults]
    if route != COMPLETIONS:
        cases += [(json.dumps(body_for(route) | {prompt: [{"role": "robot", "content": "x"}]}), f"{prompt}.0.role")]
    for content, name in cases:
        response = server.http.post(route, content=content)
        assert response.status_code == 400, content
        assert error_of(response, route)["message"].startswith(f"{name}: ")


@pytest.mark.parametrize("route", REPLYING)
@pytest.mark.parametrize("extra", [0, 500])
def test_a_prompt_that_fills_the_context_is_refused_in_the_words_that_clients_act_on(server, route, extra):
    text = "x" * (CONTEXT + extra - (0 if route == COMPLETIONS else PROMPT_TOKENS - len("Hello")))
    response = server.http.post(route, json=body_for(route, text, stream=True))
    error = error_of(response, route)
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    tokens, most = map(int, re.match(r"prompt is too long: (\d+) tokens > (\d+) maximum", error["message"]).groups())
    assert tokens == CONTEXT + extra > most >= CONTEXT - 1


def ask_as_codex(server, purpose, *items, client="codex"):
    metadata = {"x-codex-turn-metadata": json.dumps({"request_kind": purpose})}
    body = {"input": [*HELLO, *items], "stream": True, "client_metadata": metadata}
    return server.http.post(RESPONSES, json=body, headers={"lungfish-client": client})


def test_a_launched_codex_is_told_of_an_overflow_as_usage_if_compacting_can_help(server):
    called = {"type": "function_call", "call_id": "c", "name": "f"}
    flood = {"type": "function_call_output", "call_id": "c", "output": "x" * CONTEXT}
    last = frames(ask_as_codex(server, "turn", called, flood).text)[-1]
    told = last["response"]
    assert (last["type"], told["status"], told["end_turn"]) == ("response.completed", "incomplete", False)
    others = [
        ask_as_codex(server, "turn", called, flood, client="another"),
        ask_as_codex(server, "turn", called, flood, *told["output"]),
        ask_as_codex(server, "compaction", called, flood),
        ask_as_codex(server, "turn", {"role": "user", "content": "x" * CONTEXT}),
    ]
    errors = [error_of(response, RESPONSES) for response in others]
    assert [error["code"] for error in errors] == ["context_length_exceeded"] * 4
    assert told["usage"]["total_tokens"] == errors[0]["prompt_tokens"] == errors[1]["prompt_tokens"] > CONTEXT


def test_codex_must_leave_room_for_the_summary_that_it_asks_for(server):
    error = error_of(ask_as_codex(server, "compaction"), RESPONSES)
    assert (error["prompt_tokens"], error["context_tokens"]) == (PROMPT_TOKENS + SUMMARY_ROOM, CONTEXT)


@pytest.mark.parametrize("route", POSTS)
def test_half_a_surrogate_pair_is_served(server, route):
    assert server.http.post(route, content=json.dumps(body_for(route, "cut \ud83d"))).status_code == 200


SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": False}
SAMPLING = {
    "temperature": 1,
    "top_p": 0.9,
    "top_k": 5,
    "min_p": 0.1,
    "seed": 1,
    "logit_bias": {"65": 1},
    "stream": False,
}
CALL = {"name": "f", "arguments": '{"a": 1}'}
RICH = {
    MESSAGES: {
        "system": [{"type": "text", "text": "s"}],
        "tools": [{"name": "f", "input_schema": SCHEMA, "defer_loading": False}],
        "tool_choice": {"type": "auto"},
        "thinking": {"type": "enabled", "budget_tokens": 9},
        "stop_sequences": ["zz"],
        "messages": [
            *HELLO,
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [{"type": "image"}]}]},
        ],
    },
    CHAT: {
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": "auto",
        "top_logprobs": 2,
        "chat_template_kwargs": {"a": 1},
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "u"}]},
            {"role": "assistant", "tool_calls": [{"id": "c", "function": CALL}]},
            {"role": "tool", "tool_call_id": "c", "content": "r"},
        ],
    },
    COMPLETIONS: {"prompt": [1, 2], "logprobs": 1, "stop": ["zz"], "echo": False, "repetition_penalty": 1.1},
    RESPONSES: {
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", **FUNCTION}]}],
        "reasoning": {"effort": "low"},
        "text": {"format": {"type": "json_object"}},
        "input": [
            *HELLO,
            {
                "type": "reasoning",
                "summary": [{"type": "summary_text", "text": "t"}],
                "encrypted_content": "lungfish1.é",
            },
            {"type": "function_call", "call_id": "c", **CALL},
            {"type": "function_call_output", "call_id": "c", "output": "r"},
            {"type": "additional_tools", "tools": [{"type": "custom", "name": "g", "format": {"syntax": "lark"}}]},
        ],
    },
}
ODD = [None, True, 0, -1, 1e-300, 1e300, 2**64, "", "other", "\ud800\x00", [], [[]], [None], {}, {"type": "other"}]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.parametrize("route", REPLYING)
def test_no_damage_to_a_body_is_a_server_error(server, route):
    chance = random.Random(route)
    statuses = set()
    for _ in range(120):
        body = json.loads(json.dumps(SAMPLING | RICH[route]))
        for _ in range(chance.randint(1, 2)):
            holder, key = chance.choice(list(places(body)))
            holder[key] = copy.deepcopy(chance.choice(ODD))
        response = server.http.post(route, content=json.dumps(body_for(route, tokens=1) | body))
        assert response.status_code in (200, 400), (body, response.text)
        statuses.add(response.status_code)
    assert statuses == {200, 400}
    assert not any(actor["restarts"] for actor in server.status()["actors"])


def test_a_schema_that_is_only_a_reference_to_itself_is_refused_in_each_dialect(server):
    itself = {"type": "json_schema", "schema": {"$ref": "#"}}
    for route, name, fields in [
        (MESSAGES, "output_config.format", {"output_config": {"format": itself}}),
        (CHAT, "response_format", {"response_format": {"type": "json_schema", "json_schema": itself}}),
        (RESPONSES, "text.format", {"text": {"format": itself}}),
    ]:
        response = server.http.post(route, json=body_for(route, stream=True) | fields)
        assert (response.status_code, error_of(response, route)["param"]) == (400, name)


def test_the_log_has_the_requests_id_and_none_of_its_text(server):
    secret = "a private sentence"
    answered = server.http.post(CHAT, json=body_for(CHAT, secret))
    refused = server.http.post(CHAT, json=body_for(CHAT, messages=[{"role": secret}]))
    server.status()
    assert answered.headers["request-id"] in [line["request"] for line in server.logged("replied")]
    assert refused.headers["request-id"] in [line["request"] for line in server.logged("refused")]
    assert secret not in server.output


@pytest.mark.parametrize(
    ("sending", "status"),
    [
        (b"not HTTP at all\r\n\r\n", b"400"),
        (b"GET /\xff HTTP/1.1\r\nHost: localhost\r\n\r\n", b"400"),
        (b"GET /health HTTP/1.0\r\n\r\n", b"200"),
        (b"GET /%00%ff?%ff HTTP/1.1\r\nHost: localhost\r\n\r\n", b"401"),
        (b"GET /health HTTP/1.1\r\nHost: \xff..\r\n\r\n", b"403"),
        (
            b"GET /v1/responses HTTP/1.1\r\nHost: localhost\r\nConnection: upgrade\r\nUpgrade: websocket\r\n"
            b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n",
            b"404",
        ),
    ],
)
def test_odd_http_is_answered_and_harms_nothing(server, sending, status):
    with connect(server.url, sending) as connection:
        assert connection.recv(12) == b"HTTP/1.1 " + status
    assert server.actor("front")["restarts"] == 0


@pytest.fixture
def connection(server):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=PATIENCE)
    yield connection
    connection.close()


@pytest.mark.parametrize(("route", "length", "status"), [("/v2", 2, 404), ("/health", 2, 405), (CHAT, 2**30, 413)])
def test_an_answer_that_comes_before_the_body_announces_the_close(connection, route, length, status):
    connection.request("POST", route, headers={"content-length": length, "x-api-key": KEY})
    response = connection.getresponse()
    assert (response.status, response.will_close) == (status, True)


def test_one_connection_outlasts_a_head_an_error_and_a_stream(connection):
    requests = [
        ("HEAD", "/api/hello", None, 200),
        ("POST", CHAT, "{", 400),
        ("POST", CHAT, json.dumps(body_for(CHAT, stream=True)), 200),
        ("GET", "/health", None, 200),
    ]
    for method, route, body, status in requests * 10:
        connection.request(method, route, body, {"x-api-key": KEY})
        response = connection.getresponse()
        response.read()
        assert (response.status, response.will_close) == (status, False)
