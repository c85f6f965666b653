"""What each dialect writes for a reply's events, as the official SDKs read it."""

import functools
import json
import sys
from types import SimpleNamespace

import anthropic
import httpx2
import openai
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from lungfish.api.anthropic.request import MessagesBody
from lungfish.api.errors import from_refusal
from lungfish.api.openai.request import ChatBody
from lungfish.api.responses.request import ResponsesBody
from lungfish.chat.events import CallArguments, CallEnded, CallStarted, Ended, Text, Thought
from lungfish.front.stream import Progress, Score, TokenUsage
from lungfish.messages.refusal import Broken
from tests.support.http import frames

HI = [{"role": "user", "content": "Hi"}]
TOOL_LOOP = [
    Thought("Let me"),
    Thought(" see."),
    Text("Read\u2028"),
    Text("ing."),
    CallStarted("read"),
    CallArguments('{"path": {"a": 1}'),
    CallArguments("}"),
    CallEnded(complete=True),
    CallStarted("list"),
    CallEnded(complete=True),
    Ended("tool_use"),
]
CUT_OFF = [CallStarted("read"), CallArguments('{"path": "a"}'), CallEnded(complete=False), Ended("length")]
BROKEN = from_refusal(Broken(message="It broke."), {})
# The fields that OpenResponses requires of a response.
NEVER_NULL = (
    *("id", "object", "created_at", "status", "model", "output", "tools", "tool_choice", "truncation", "text", "top_p"),
    *("parallel_tool_calls", "presence_penalty", "frequency_penalty", "top_logprobs", "temperature", "store"),
    *("background", "service_tier"),
)
MAY_BE_NULL = (
    *("completed_at", "incomplete_details", "previous_response_id", "instructions", "error", "reasoning", "usage"),
    *("max_output_tokens", "max_tool_calls", "metadata", "safety_identifier", "prompt_cache_key"),
)
adapter = functools.cache(TypeAdapter)  # Each takes long to build.


def writer_for(kind, thinks=False, **fields):
    stream = SimpleNamespace(id="1", model="m", created=0, opens_with_thought=thinks, usage=TokenUsage(100, 60, 9, 2))
    stream.sampling = None
    return kind.parse({"messages": HI, "input": HI, "max_tokens": 9} | fields).writer(stream)


def written(writer, updates, waited=0):
    text = writer.encode(writer.start())
    if waited:
        text += writer.encode(writer.keep_alive(waited))
    return text + writer.encode(writer.feed(updates)) + writer.last_line


def client(kind, text):
    answer = httpx2.Response(200, headers={"content-type": "text/event-stream"}, text=text)
    http = httpx2.Client(transport=httpx2.MockTransport(lambda _: answer))
    return kind(api_key="none", base_url="http://localhost", http_client=http)


def read_message(text):
    with client(anthropic.Anthropic, text).messages.stream(model="m", max_tokens=9, messages=HI) as stream:
        return stream.get_final_message()


def read_chat(text):
    with client(openai.OpenAI, text).chat.completions.stream(model="m", messages=HI) as stream:
        return stream.get_final_completion()


def read_response(text):
    with client(openai.OpenAI, text).responses.stream(model="m", input="Hi") as stream:
        return stream.get_final_response()


def test_a_message_is_the_same_streamed_and_whole():
    writer = writer_for(MessagesBody)
    text = written(writer, TOOL_LOOP)
    for frame in frames(text):
        adapter(RawMessageStreamEvent).validate_python(frame)
    for message in (read_message(text), Message.model_validate(writer.whole())):
        thought, said, first, second = message.content
        assert (thought.thinking, said.text, message.stop_reason) == ("Let me see.", "Read\u2028ing.", "tool_use")
        assert thought.signature
        assert [(call.name, call.input) for call in (first, second)] == [("read", {"path": {"a": 1}}), ("list", {})]
        assert first.id != second.id
        usage = message.usage
        assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (40, 60, 9)


def test_a_chat_completion_is_the_same_streamed_and_whole():
    writer = writer_for(ChatBody, stream_options={"include_usage": True})
    text = written(writer, TOOL_LOOP, waited=5)
    for frame in frames(text):
        ChatCompletionChunk.model_validate(frame)
    for completion in (read_chat(text), ChatCompletion.model_validate(writer.whole())):
        [choice] = completion.choices
        assert (choice.message.reasoning_content, choice.message.content) == ("Let me see.", "Read\u2028ing.")
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]
        assert (calls, choice.finish_reason) == ([("read", {"path": {"a": 1}}), ("list", {})], "tool_calls")
        assert (completion.usage.total_tokens, completion.usage.prompt_tokens_details.cached_tokens) == (109, 60)


def test_a_response_is_the_same_streamed_and_whole():
    writer = writer_for(ResponsesBody)
    text = written(writer, TOOL_LOOP, waited=5)
    events = [adapter(ResponseStreamEvent).validate_python(frame) for frame in frames(text)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    whole = Response.model_validate(writer.whole())
    assert [event.item for event in events if event.type == "response.output_item.done"] == whole.output
    for response in (read_response(text), whole):
        thought, _, first, second = response.output
        assert (thought.summary[0].text, response.output_text) == ("Let me see.", "Read\u2028ing.")
        assert thought.encrypted_content
        assert [(call.name, call.arguments) for call in (first, second)] == [
            ("read", '{"path": {"a": 1}}'),
            ("list", "{}"),
        ]
        assert (response.usage.total_tokens, response.usage.input_tokens_details.cached_tokens) == (109, 60)


def test_calls_go_back_to_their_namespace_and_a_custom_tools_text_streams():
    tools = [
        {"type": "namespace", "name": "files", "tools": [{"type": "function", "name": "read"}]},
        {"type": "custom", "name": "patch"},
    ]
    patch = [CallArguments('{"input": "+a\\'), CallArguments('n+b"}')]
    updates = [CallStarted("files__read"), CallEnded(True), CallStarted("patch"), *patch, CallEnded(True)]
    text = written(writer_for(ResponsesBody, tools=tools), [*updates, Ended("tool_use")])
    read, custom = read_response(text).output
    assert (read.type, read.namespace, read.name) == ("function_call", "files", "read")
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", "+a\n+b")
    deltas = [frame["delta"] for frame in frames(text) if frame["type"] == "response.custom_tool_call_input.delta"]
    assert deltas == ["+a", "\n+b"]


def test_a_call_that_is_cut_off_is_shown_and_never_parses():
    message, chat, response = (writer_for(kind) for kind in (MessagesBody, ChatBody, ResponsesBody))
    streamed = "".join(frame.get("delta", {}).get("partial_json", "") for frame in frames(written(message, CUT_OFF)))
    written(chat, CUT_OFF)
    written(response, CUT_OFF)
    [choice], [item] = chat.whole()["choices"], response.whole()["output"]
    assert (
        streamed == choice["message"]["tool_calls"][0]["function"]["arguments"] == item["arguments"] == '{"path": "a"'
    )
    assert (message.whole()["stop_reason"], choice["finish_reason"]) == ("max_tokens", "length")
    assert item["status"] == "incomplete"
    assert message.whole()["content"] == [{"type": "text", "text": '[Incomplete call to read: {"path": "a"]'}]


@pytest.mark.parametrize("ending", ["length", "failure"])
@pytest.mark.parametrize(("updates", "whole"), [(1, 0), (3, 1), (6, 2)], ids=["thought", "message", "call"])
def test_only_the_item_that_was_cut_short_is_incomplete(updates, whole, ending):
    writer = writer_for(ResponsesBody)
    events = list(writer.feed(TOOL_LOOP[:updates]))
    events += writer.feed([Ended("length")]) if ending == "length" else writer.failure(BROKEN)
    statuses = [item["status"] for item in events[-1]["response"]["output"]]
    assert (statuses, events[-1]["response"]["completed_at"]) == (["completed"] * whole + ["incomplete"], None)
    done = [event["item"]["status"] for event in events if event["type"] == "response.output_item.done"]
    assert done == (statuses if ending == "length" else statuses[:-1])


def test_every_response_in_a_stream_has_the_fields_that_openresponses_requires():
    ended, failed = (writer_for(ResponsesBody, return_progress=True) for _ in range(2))
    text = written(ended, [Progress(80), *TOOL_LOOP], waited=5)
    responses = [frame["response"] for frame in (*frames(text), *failed.failure(BROKEN)) if "response" in frame]
    assert [response["status"] for response in responses] == ["in_progress"] * 4 + ["completed", "failed"]
    for response in responses:
        assert response.keys() >= {*NEVER_NULL, *MAY_BE_NULL}
        assert None not in map(response.get, NEVER_NULL)
        assert (response["completed_at"] is not None) == (response["status"] == "completed")
    assert text.endswith("\n\ndata: [DONE]\n\n")


def test_a_response_repeats_its_request_and_a_keep_alive_only_the_short_settings():
    tool = {"type": "function", "name": "read", "description": "Reads.", "parameters": {"a": 1}, "strict": True}
    shape = {"type": "json_schema", "name": "n", "description": "d", "schema": {"type": "object"}, "strict": True}
    long = {"instructions": "Be brief.", "tools": [tool], "text": {"format": shape, "verbosity": "low"}}
    short = {"temperature": 0.5, "top_p": 0.25, "presence_penalty": 1, "frequency_penalty": -1, "top_logprobs": 2}
    short |= {"max_output_tokens": 20, "max_tool_calls": 3, "parallel_tool_calls": False, "metadata": {"a": "b"}}
    short |= {"tool_choice": {"type": "function", "name": "read"}, "reasoning": {"effort": "high", "summary": "auto"}}
    short |= {"prompt_cache_key": "key", "safety_identifier": "me"}
    created, _, alive, last = frames(written(writer_for(ResponsesBody, **long, **short), [Ended("end_turn")], waited=5))
    for event in (created, last):
        assert event["response"].items() >= (long | short).items()
    assert alive["response"].items() >= (short | {"instructions": None, "tools": []}).items()
    assert "schema" not in json.dumps(alive)


def test_settings_that_openresponses_lacks_are_repeated_in_its_terms():
    tools = [{"type": "namespace", "name": "a", "tools": [{"type": "custom", "name": "b"}]}, {"type": "web_search"}]
    odd = {"reasoning": {"effort": "minimal", "summary": "none"}, "text": {"verbosity": 1}, "prompt_cache_key": []}
    response = writer_for(ResponsesBody, tools=tools, **odd).whole()
    assert [response[name] for name in odd] == [{"effort": "low", "summary": None}, {"format": {"type": "text"}}, None]
    assert [(tool["type"], tool["name"]) for tool in response["tools"]] == [("function", "a__b")]


@pytest.mark.parametrize(("limit", "event"), [(9, "incomplete"), (None, "completed"), (10**6, "completed")])
def test_response_incomplete_is_sent_only_for_the_clients_own_limit(limit, event):
    last = frames(written(writer_for(ResponsesBody, max_output_tokens=limit), [Text("a"), Ended("length")]))[-1]
    assert (last["type"], last["response"]["status"]) == (f"response.{event}", "incomplete")


@pytest.mark.parametrize(
    ("thinks", "update", "delta"),
    [
        (True, Thought("a"), {"type": "thinking_delta", "thinking": ""}),
        (False, Text("a"), {"type": "text_delta", "text": ""}),
    ],
)
def test_a_long_wait_is_filled_with_empty_deltas_of_the_block_that_follows(thinks, update, delta):
    text = written(writer_for(MessagesBody, thinks), [update, Ended("end_turn")], waited=60)
    assert delta in [frame.get("delta") for frame in frames(text)]
    assert len(read_message(text).content) == 1


def test_a_short_wait_leaves_no_empty_block_before_a_call():
    text = written(writer_for(MessagesBody), TOOL_LOOP[4:], waited=5)
    assert {"type": "ping"} in frames(text)
    assert [block.type for block in read_message(text).content] == ["tool_use", "tool_use"]


def test_each_openai_dialect_keeps_alive_in_the_way_that_its_client_honours():
    [chunk], [event] = writer_for(ChatBody).keep_alive(5), writer_for(ResponsesBody).keep_alive(5)
    assert (chunk["choices"][0]["delta"], event["type"]) == ({}, "response.in_progress")


@pytest.mark.parametrize("kind", [MessagesBody, ChatBody, ResponsesBody])
def test_prefill_progress_is_sent_only_when_asked_for(kind):
    assert not list(writer_for(kind).feed([Progress(80)]))
    [frame] = writer_for(kind, return_progress=True).feed([Progress(80)])
    assert frame["prompt_progress"] == {"total": 100, "cache": 60, "processed": 80}


def test_a_failure_in_mid_stream_reaches_each_sdk_with_its_message():
    def failing(kind):
        writer = writer_for(kind)
        return writer.encode([*writer.start(), *writer.feed([Text("a")]), *writer.failure(BROKEN)])

    with pytest.raises(anthropic.APIError, match="It broke"):
        read_message(failing(MessagesBody))
    with pytest.raises(openai.APIError, match="It broke"):
        read_chat(failing(ChatBody))
    last = adapter(ResponseStreamEvent).validate_python(frames(failing(ResponsesBody))[-1])
    assert (last.type, last.response.error.message) == ("response.failed", "It broke.")


def test_a_message_is_valid_json_even_if_an_argument_is_past_every_float():
    writer = writer_for(MessagesBody)
    written(writer, [CallStarted("f"), CallArguments('{"a": [1e999, 0.5]}'), CallEnded(True), Ended("tool_use")])
    assert writer.whole()["content"][0]["input"] == {"a": [sys.float_info.max, 0.5]}


def test_logprobs_are_valid_json_even_for_half_a_character_and_no_chance():
    score = Score(b"\xc3", -0.5, (Score(b"a", float("-inf")),))
    [entry] = (
        read_chat(written(writer_for(ChatBody, logprobs=True), [score, Ended("end_turn")])).choices[0].logprobs.content
    )
    assert (entry.bytes, entry.logprob, entry.top_logprobs[0].logprob) == ([0xC3], -0.5, -9999)
