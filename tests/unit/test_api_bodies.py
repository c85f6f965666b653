"""Decoding a body, and translating each dialect to the one internal request."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lungfish.api import body
from lungfish.api.anthropic.request import MessagesBody
from lungfish.api.body import MAX_ITEMS
from lungfish.api.errors import ApiError
from lungfish.api.openai.request import ChatBody, CompletionBody
from lungfish.api.responses.request import MAX_METADATA, ResponsesBody
from lungfish.api.responses.tools import CustomInput
from lungfish.api.responses.writer import seal
from lungfish.messages.conversation import (
    AssistantTurn,
    NamedTool,
    SystemTurn,
    Thinking,
    ToolCall,
    ToolTurn,
    UserTurn,
)

SCHEMA = {"type": "object", "properties": {"path": {"type": "string", "default": None}}}
HI = [{"role": "user", "content": "Hi"}]
DEFAULTS = {
    MessagesBody: {"messages": HI, "max_tokens": 9},
    ChatBody: {"messages": HI},
    ResponsesBody: {"input": HI},
    CompletionBody: {"prompt": "Hi"},
}


def prompt(kind, **fields):
    return kind.parse(DEFAULTS[kind] | fields).request().prompt


def refusal(function, *arguments, **fields):
    with pytest.raises(ApiError) as caught:
        function(*arguments, **fields)
    return caught.value


def test_half_a_surrogate_pair_is_replaced_and_a_whole_one_kept():
    assert body.decode(rb'{"a\udc00": ["x\ud83d", "\ud83d\ude00"]}') == {"a\ufffd": ["x\ufffd", "\U0001f600"]}


def test_a_byte_order_mark_is_skipped():
    assert body.decode(b'\xef\xbb\xbf{"a": 1}') == {"a": 1}


@pytest.mark.parametrize("number", ["NaN", "Infinity", "-Infinity", "1e999"])
def test_a_number_that_is_not_finite_is_named_wherever_it_is(number):
    assert refusal(body.decode, b'{"tools": [{"maximum": %s}]}' % number.encode()).param == "tools.0.maximum"


def test_nesting_is_served_up_to_the_stated_limit():
    def nested(depth):
        return b'{"a":' * depth + b"1" + b"}" * depth

    assert body.decode(nested(body.MAX_DEPTH))
    assert refusal(body.decode, nested(body.MAX_DEPTH + 1)).status == 413


def test_values_are_counted_outside_strings_only():
    text = '\\",[{' * body.MAX_VALUES + "\\"
    assert body.decode(json.dumps({"a": text}).encode()) == {"a": text}
    assert refusal(body.decode, b'{"a":[' + b"[]," * body.MAX_VALUES + b"0]}").status == 413


@pytest.mark.parametrize(
    ("document", "what"),
    [
        (b"[" + b"{}," * body.MAX_CONTAINERS + b"0]", "objects and arrays"),
        (b"[" + b"0," * body.MAX_VALUES + b"0]", "keys and values"),
        (b"{" + b'"":0,' * (body.MAX_VALUES // 2) + b'"":0}', "keys and values"),
    ],
    ids=["containers", "values", "keys"],
)
def test_too_many_values_are_refused_in_a_body_and_in_the_arguments_of_its_calls(document, what):
    most = document[: len(document) * 2 // 3].decode()
    message = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": most}}]}
    item = {"type": "function_call", "call_id": "c", "name": "f", "arguments": most}
    assert prompt(ChatBody, messages=[message]).turns[0].calls[0].arguments == most
    for error in (
        refusal(body.decode, b'{"a":%s}' % document),
        refusal(prompt, ChatBody, messages=[message] * 2),
        refusal(prompt, ResponsesBody, input=[item] * 2),
    ):
        assert (error.status, what in error.message) == (413, True)


@given(st.lists(st.text('\\",[a', max_size=6), min_size=1, max_size=6), st.integers(1, 7))
def test_strings_are_skipped_wherever_a_slice_ends(texts, size):
    with mock.patch.object(body, "_SLICE", size):
        outside = b"".join(body._outside_strings(json.dumps(texts).encode()))
    assert outside == b"[" + b", " * (len(texts) - 1) + b"]"


def test_an_integer_may_be_as_large_as_any_double_but_not_endless():
    assert body.decode(b'{"a": %d}' % -(2**1024)) == {"a": -(2**1024)}
    assert "digits" in refusal(body.decode, b'{"a": %d}' % 10**body.MAX_DIGITS).message


def test_a_very_long_tool_loop_is_inside_every_limit():
    call = {"type": "tool_use", "id": "c", "name": "read", "input": {"path": "a", "lines": [1, 2]}}
    said = [{"type": "thinking", "thinking": "So.", "signature": "s"}, {"type": "text", "text": "Next."}, call]
    result = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "ok"}]}
    exchanges = [{"role": "assistant", "content": said}, {"role": "user", "content": [result]}] * 10_000
    schema = {"type": "object", "properties": {f"p{number}": SCHEMA for number in range(5)}}
    tools = [{"name": f"mcp__server__{number}", "input_schema": schema} for number in range(1000)]
    conversation = prompt(MessagesBody, **body.decode(json.dumps({"messages": exchanges, "tools": tools}).encode()))
    assert (len(conversation.turns), len(conversation.tools)) == (20_000, 1000)


def test_one_body_is_read_while_a_thread_is_inside_another(monkeypatch):
    inside, overtaken = threading.Event(), threading.Event()

    def flatten(tools):
        if tools:
            inside.set()
            assert overtaken.wait(30)
        return []

    monkeypatch.setattr("lungfish.api.responses.request.flatten", flatten)
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(prompt, ResponsesBody, tools=[{"type": "function", "name": "f"}])
        inside.wait()
        quick = prompt(ResponsesBody)
        overtaken.set()
        assert slow.result() == quick


def test_the_three_dialects_say_one_tool_loop_in_the_same_way():
    anthropic = prompt(
        MessagesBody,
        system=[{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        tools=[
            {"name": "read", "description": "Reads.", "input_schema": SCHEMA},
            {"type": "web_search_1", "name": "w"},
        ],
        tool_choice={"type": "tool", "name": "read", "disable_parallel_tool_use": True},
        output_config={"effort": "high", "format": {"type": "json_schema", "schema": SCHEMA}},
        messages=[
            *HI,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": "x"},
                    {"type": "text", "text": "Looking."},
                    {"type": "tool_use", "id": "c", "name": "read", "input": {"path": "é"}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "ok"}]},
        ],
    )
    call = {"name": "read", "arguments": '{"path": "é"}'}
    function = {"name": "read", "description": "Reads.", "parameters": SCHEMA}
    chat = prompt(
        ChatBody,
        tools=[{"type": "function", "function": function}],
        tool_choice={"type": "function", "function": {"name": "read"}},
        parallel_tool_calls=False,
        reasoning_effort="high",
        response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}},
        messages=[
            {"role": "developer", "content": "Be brief."},
            *HI,
            {
                "role": "assistant",
                "content": "Looking.",
                "reasoning_content": "Hm.",
                "tool_calls": [{"id": "c", "type": "function", "function": call}],
            },
            {"role": "tool", "tool_call_id": "c", "content": "ok"},
        ],
    )
    responses = prompt(
        ResponsesBody,
        instructions="Be brief.",
        tools=[{"type": "function", **function}, {"type": "web_search"}],
        tool_choice={"type": "function", "name": "read"},
        parallel_tool_calls=False,
        reasoning={"effort": "high", "summary": "auto"},
        text={"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}},
        input=[
            *HI,
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": seal("Hm.")},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
            {"type": "function_call", "call_id": "c", **call},
            {"type": "function_call_output", "call_id": "c", "output": "ok"},
        ],
    )
    assert anthropic == chat == responses
    assert chat.turns == (
        SystemTurn(text="Be brief."),
        UserTurn(text="Hi"),
        AssistantTurn(text="Looking.", thinking="Hm.", calls=(ToolCall(id="c", **call),)),
        ToolTurn(call_id="c", text="ok"),
    )
    assert [(tool.name, tool.parameters) for tool in chat.tools] == [("read", SCHEMA)]
    assert (chat.tool_choice, chat.parallel_calls, chat.output_schema) == (NamedTool(name="read"), False, SCHEMA)
    assert chat.thinking == Thinking(effort="high")


def test_the_billing_header_is_dropped_in_either_form():
    header = "x-anthropic-billing-header: cc_version=2.1; cch=1a2b;"
    blocks = [{"type": "text", "text": header}, {"type": "text", "text": "Be brief."}]
    expected = prompt(MessagesBody, system="Be brief.")
    assert prompt(MessagesBody, system=blocks) == prompt(MessagesBody, system=f"{header}\nBe brief.") == expected


@pytest.mark.parametrize("content", ["Note.", [{"type": "text", "text": "Note."}]])
def test_a_system_message_stays_in_its_place(content):
    turns = prompt(MessagesBody, messages=[*HI, {"role": "system", "content": content}]).turns
    assert turns == (UserTurn(text="Hi"), SystemTurn(text="Note."))


@pytest.mark.parametrize(
    "block",
    [
        {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "tool_reference", "tool_name": "late"}]},
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "late"}},
    ],
)
def test_a_deferred_tool_is_spelt_out_where_it_is_referred_to(block):
    tools = [{"name": "a"}, {"name": "late", "input_schema": SCHEMA, "defer_loading": True}, {"name": "b"}]
    conversation = prompt(MessagesBody, tools=tools, messages=[*HI, {"role": "user", "content": [block]}])
    assert [tool.name for tool in conversation.tools if not tool.deferred] == ["a", "b"]
    assert json.dumps(SCHEMA) in conversation.turns[-1].text


def test_additional_tools_join_the_list_only_before_the_first_reply():
    def more(name):
        return {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": name}]}

    conversation = prompt(
        ResponsesBody, input=[more("early"), *HI, {"role": "assistant", "content": "."}, more("late")]
    )
    assert [(tool.name, tool.deferred) for tool in conversation.tools] == [("early", False), ("late", True)]
    assert [turn.role for turn in conversation.turns] == ["user", "assistant", "system"]
    assert '"late"' in conversation.turns[-1].text


def test_namespaces_and_custom_tools_become_functions_in_the_list_and_in_history():
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    conversation = prompt(
        ResponsesBody,
        tools=[
            {"type": "namespace", "name": "files", "tools": [{"type": "function", "name": "read"}]},
            {"type": "custom", "name": "patch", "format": grammar},
        ],
        input=[
            *HI,
            {"type": "function_call", "call_id": "a", "namespace": "files", "name": "read", "arguments": "{}"},
            {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+x\n"},
        ],
    )
    assert [tool.name for tool in conversation.tools] == ["files__read", "patch"]
    assert "start: /.+/" in conversation.tools[1].description
    calls = conversation.turns[-1].calls
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [
        ("files__read", {}),
        ("patch", {"input": "+x\n"}),
    ]


@given(st.text(), st.booleans(), st.integers(1, 9))
def test_a_custom_tools_text_is_read_however_its_json_is_cut(text, escaped, size):
    arguments = json.dumps({"input": text, "more": "x"}, ensure_ascii=escaped)
    reader = CustomInput()
    assert "".join(reader.feed(arguments[at : at + size]) for at in range(0, len(arguments), size)) == text


@pytest.mark.parametrize(
    ("kind", "fields", "expected"),
    [
        (MessagesBody, {}, Thinking()),
        (MessagesBody, {"thinking": {"type": "adaptive"}}, Thinking(enabled=True)),
        (MessagesBody, {"thinking": {"type": "enabled", "budget_tokens": 50}}, Thinking(enabled=True, budget=50)),
        (MessagesBody, {"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}}, Thinking(enabled=False)),
        (ChatBody, {"reasoning_effort": "none"}, Thinking(enabled=False)),
        (ChatBody, {"enable_thinking": False}, Thinking(enabled=False)),
        (ChatBody, {"thinking_budget": 7}, Thinking(enabled=True, budget=7)),
        (ResponsesBody, {"reasoning": {"effort": "minimal"}}, Thinking(effort="low")),
    ],
)
def test_thinking_is_read_in_each_of_its_spellings(kind, fields, expected):
    assert prompt(kind, **fields).thinking == expected


def test_a_last_assistant_message_is_continued_in_the_anthropic_dialect_only():
    messages = [*HI, {"role": "assistant", "content": "The answer is"}]
    assert prompt(MessagesBody, messages=messages).continue_last_turn
    assert not prompt(ChatBody, messages=messages).continue_last_turn


def user(*content):
    return [{"role": "user", "content": list(content)}]


@pytest.mark.parametrize(
    ("kind", "fields", "param"),
    [
        (MessagesBody, {"max_tokens": None}, "max_tokens"),
        (MessagesBody, {"max_tokens": True}, "max_tokens"),
        (MessagesBody, {"messages": [{"role": "robot", "content": "x"}]}, "messages.0.role"),
        (MessagesBody, {"messages": [{"role": "user"}]}, "messages.0.content"),
        (MessagesBody, {"messages": user({"type": "text"})}, "messages.0.content.0.text"),
        (MessagesBody, {"messages": user({"type": "text", "text": 1})}, "messages.0.content.0.text"),
        (MessagesBody, {"messages": user({"text": "x"})}, "messages.0.content.0.type"),
        (MessagesBody, {"tools": [{"description": "x"}]}, "tools.0.name"),
        (MessagesBody, {"tool_choice": {"type": "tool", "name": "absent"}}, "tool_choice"),
        (MessagesBody, {"tool_choice": {"type": "any"}}, "tool_choice"),
        (ChatBody, {"messages": [{"role": "robot", "content": "x"}]}, "messages.0.role"),
        (ChatBody, {"tools": [{"type": "function", "function": {}}]}, "tools.0.function.name"),
        (ChatBody, {"tool_choice": "sometimes"}, "tool_choice"),
        (ChatBody, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (ChatBody, {"logit_bias": {"word": 1}}, "logit_bias"),
        (ChatBody, {"logit_bias": {"1": 101}}, "logit_bias"),
        (ChatBody, {"messages": HI * (MAX_ITEMS + 1)}, "messages"),
        (MessagesBody, {"messages": [None] * (MAX_ITEMS + 1)}, "messages"),
        (MessagesBody, {"tools": [{"name": f"f{number}"} for number in range(body.MAX_TOOLS + 1)]}, "tools"),
        (ResponsesBody, {"tools": [{"type": "namespace", "name": "n" * (body.MAX_NAME_LENGTH + 1)}]}, "tools.0.name"),
        (ResponsesBody, {"metadata": {"a": "a" * MAX_METADATA}}, "metadata"),
        (ChatBody, {"n": 129}, "n"),
        (ChatBody, {"functions": [{"name": "f"}]}, "functions"),
        (CompletionBody, {"prompt": ["a"] * 9, "n": 128}, "prompt"),
        (CompletionBody, {"prompt": []}, "prompt"),
        (CompletionBody, {"prompt": ["a", [1]]}, "prompt.1"),
        (CompletionBody, {"prompt": [[1], [2, -1]]}, "prompt.1.1"),
        (CompletionBody, {"prompt": "a", "best_of": 2}, "best_of"),
        (CompletionBody, {"prompt": "a", "max_tokens": 0}, "max_tokens"),
        (CompletionBody, {"prompt": [1], "suffix": "z"}, "suffix"),
        (CompletionBody, {"prompt": "a", "suffix": "z", "echo": True}, "echo"),
        (CompletionBody, {"prompt": [1, -1]}, "prompt.1"),
        (ResponsesBody, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (ResponsesBody, {"input": [{"type": "item_reference", "id": "x"}]}, "input.0"),
        (ResponsesBody, {"input": [{"type": "web_search_call"}]}, "input"),
    ],
)
def test_a_fault_is_named_by_its_path_in_the_body(kind, fields, param):
    error = refusal(prompt, kind, **fields)
    assert (error.status, error.param) == (400, param)
    assert error.message.startswith(f"{param}: ")


def test_nulls_whole_floats_and_unknown_fields_are_read_as_people_mean_them():
    fields = {"max_tokens": 5.0, "stop": "x", "top_k": -1, "temperature": 1, "tools": None, "n": None, "new": {}}
    request = ChatBody.parse({"messages": HI} | fields).request()
    assert (request.max_tokens, request.stop_strings, request.sampling.top_k) == (5, ("x",), 0)


@pytest.mark.parametrize("kind", DEFAULTS)
def test_the_manual_lists_every_field(kind):
    listed = set(re.findall(r"`(\w+)", (Path(__file__).parents[2] / "docs/api.md").read_text()))
    assert kind.model_fields.keys() <= listed
