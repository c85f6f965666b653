"""Conversations in the shapes that the coding agents send, oddities and all. `ops/clients` runs the real ones."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.scripted import scripted_model
from tests.support.server import Server

KEY = "test-key"
RULES = "Work with care. " * 150
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
THOUGHT = "Two reads."
CALLS = [{"path": "one"}, {"path": "two"}]
ANSWER = "That is all."


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    call = "<tool_call>\n<function=read>\n<parameter=path>\n{path}\n</parameter>\n</function>\n</tool_call>"
    reply = f"{THOUGHT}\n</think>\n\n" + "\n".join(call.format(**arguments) for arguments in CALLS)
    model = scripted_model(reply, "qwen3_8", cues={"ENOUGH": f"So.\n</think>\n\n{ANSWER}"})
    with Server(model, home=tmp_path_factory.mktemp("home"), api_key=KEY) as server:
        yield server


def post(server, route, body):
    response = server.http.post(route, json=body, headers={"x-api-key": "", "authorization": f"Bearer {KEY}"})
    assert response.status_code == 200, response.text
    return response


def events(server, route, body):
    lines = post(server, route, body | {"stream": True}).text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def text(words, kind="text"):
    return {"type": kind, "text": words}


def claude_body(turn, messages, *later_tools):
    deferred = [{"name": name, "input_schema": SCHEMA, "defer_loading": True} for name in ("spare", *later_tools)]
    return {
        "model": "claude-sonnet-5",
        "max_tokens": 128_000,
        "system": [
            text(f"x-anthropic-billing-header: cc_version=2.1; cch={turn};"),
            text(RULES) | {"cache_control": {"type": "ephemeral"}},
        ],
        "tools": [{"name": "read", "input_schema": SCHEMA}, *deferred, {"name": "write", "input_schema": SCHEMA}],
        "messages": messages,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "safeguards": [{"type": "any"}],
        "metadata": {"user_id": json.dumps({"session_id": turn})},
    }


def prompt_size(usage):
    return usage["input_tokens"] + usage["cache_read_input_tokens"] + usage["cache_creation_input_tokens"]


def test_claude_codes_second_turn_reuses_its_first_whatever_it_respells(server):
    ask = {"role": "user", "content": [text("A reminder."), text("Claude, read both.")]}
    note = {"role": "system", "content": [text("The folder is empty.") | {"cache_control": {"type": "ephemeral"}}]}
    first = post(server, "/v1/messages?beta=true", claude_body(1, [ask, note])).json()
    thought, *calls = first["content"]
    assert (thought["thinking"], [call["input"] for call in calls]) == (THOUGHT, CALLS)
    assert "safeguard" not in json.dumps(first)

    rewritten = [calls[0] | {"input": {"path": "/project/one"}}, calls[1] | {"input": {"__unparsed": {"raw": "{"}}}]
    found = [
        {"type": "tool_reference", "tool_name": "late"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
        {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": calls[0]["id"], "content": found},
        {"type": "tool_result", "tool_use_id": calls[1]["id"], "content": "Not valid.", "is_error": True},
    ]
    history = [
        ask,
        {"role": "system", "content": "The folder is empty."},
        {"role": "assistant", "content": [thought, *rewritten]},
        {"role": "user", "content": results},
        {"role": "system", "content": "ENOUGH"},
    ]
    second = post(server, "/v1/messages?beta=true", claude_body(2, history, "late")).json()
    assert second["content"][-1]["text"] == ANSWER
    assert second["usage"]["cache_read_input_tokens"] >= 0.95 * prompt_size(first["usage"])


def test_claude_codes_probes_are_answered_and_a_retry_has_ids_of_its_own(server):
    assert server.http.head("/api/hello").status_code == 200
    body = claude_body(1, [{"role": "user", "content": "Count this."}])
    with ThreadPoolExecutor(16) as pool:
        counts = list(pool.map(lambda _: post(server, "/v1/messages/count_tokens?beta=true", body).json(), range(32)))
    streamed = events(server, "/v1/messages?beta=true", body)
    retried = post(server, "/v1/messages?beta=true", body | {"stream": False}).json()

    assert {count["input_tokens"] for count in counts} == {prompt_size(retried["usage"])}
    blocks = [streamed[0]["message"], *(event.get("content_block", {}) for event in streamed), retried]
    ids = [block["id"] for block in [*blocks, *retried["content"]] if "id" in block]
    assert len(set(ids)) == len(ids) == 6


def test_codexs_second_turn_reuses_its_first_with_tools_that_came_late(server):
    def turn(items):
        function = {"type": "function", "name": "read", "strict": False, "parameters": SCHEMA}
        tools = [
            function,
            {"type": "namespace", "name": "goals", "description": "Goals.", "tools": [function]},
            {
                "type": "custom",
                "name": "patch",
                "format": {"type": "grammar", "syntax": "lark", "definition": "a: /./"},
            },
            {"type": "web_search", "external_web_access": False},
        ]
        body = {"input": items, "tools": tools, "tool_choice": "auto", "parallel_tool_calls": True, "store": False}
        body |= {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"], "client_metadata": {}}
        seen = events(server, "/v1/responses", body)
        assert seen[-1]["type"] == "response.completed"
        return [it["item"] for it in seen if it["type"] == "response.output_item.done"], seen[-1]["response"]["usage"]

    said = [("developer", RULES), ("developer", "Stay in the folder."), ("user", "A folder."), ("user", "Read both.")]
    opening = [{"type": "message", "role": role, "content": [text(words, "input_text")]} for role, words in said]
    (thought, *calls), first = turn(opening)
    assert (thought["summary"][0]["text"], [json.loads(call["arguments"]) for call in calls]) == (THOUGHT, CALLS)

    outputs = [[{"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "high"}], "ENOUGH"]
    results = [
        {"type": "function_call_output", "call_id": call["call_id"], "output": output}
        for call, output in zip(calls, outputs, strict=True)
    ]
    late = {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": "late"}]}
    cut_off = calls[1] | {"status": "incomplete", "arguments": '{"path": "tw'}
    items, second = turn([*opening, thought | {"content": None}, calls[0], cut_off, *results, late])
    assert items[-1]["content"][0]["text"] == ANSWER
    assert second["input_tokens_details"]["cached_tokens"] >= 0.95 * first["input_tokens"]


def test_opencodes_second_turn_reuses_its_first(server):
    def turn(messages):
        schema = SCHEMA | {"$schema": "https://json-schema.org/draft/2020-12/schema"}
        body = {
            "messages": messages,
            "tools": [{"type": "function", "function": {"name": "read", "parameters": schema}}],
        }
        body |= {"tool_choice": "auto", "max_tokens": 32_000, "stream_options": {"include_usage": True}}
        *chunks, last = events(server, "/v1/chat/completions", body)
        return [chunk["choices"][0]["delta"] for chunk in chunks], last["usage"]

    opening = [{"role": "system", "content": RULES}, {"role": "user", "content": "opencode, read both."}]
    deltas, first = turn(opening)
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == THOUGHT
    pieces = [call for delta in deltas for call in delta.get("tool_calls", [])]
    calls = [piece for piece in pieces if "id" in piece]
    for call in calls:
        arguments = "".join(piece["function"]["arguments"] for piece in pieces if piece["index"] == call["index"])
        assert json.loads(arguments) == CALLS[call["index"]]
        call["function"]["arguments"] = arguments.replace(": ", ":")

    reply = {"role": "assistant", "content": "", "reasoning_content": THOUGHT, "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "An image."} for call in calls]
    attached = {"role": "user", "content": [text("Attached:"), text("ENOUGH")]}
    deltas, second = turn([*opening, reply, *results, attached])
    assert (len(calls), "".join(delta.get("content", "") for delta in deltas)) == (2, ANSWER)
    assert second["prompt_tokens_details"]["cached_tokens"] >= 0.95 * first["prompt_tokens"]


@pytest.mark.parametrize(
    ("choice", "calls"),
    [({"type": "none"}, 0), ({"type": "auto", "disable_parallel_tool_use": True}, 1), ({"type": "any"}, 2)],
)
def test_the_choice_of_tool_bounds_the_calls(server, choice, calls):
    body = claude_body(1, [{"role": "user", "content": "Choose."}]) | {"tool_choice": choice, "max_tokens": 200}
    content = post(server, "/v1/messages", body).json()["content"]
    assert [block["input"] for block in content if block["type"] == "tool_use"] == CALLS[:calls]
