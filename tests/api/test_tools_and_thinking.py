"""Each model family's replies, from real weights through a real server to the official SDKs."""

import json
import os
import signal

import anthropic
import jsonschema
import openai
import pytest

from tests.support.chat import ARGUMENTS, CALLS, THOUGHT, THOUGHTS, WRITE
from tests.support.scripted import scripted_model, templated_model
from tests.support.server import Server

TEMPLATES = ["qwen3", "qwen3_8", "glm4_7", "gemma4_v5", "gptoss", "mistral_medium_3_5"]
ASK = [{"role": "user", "content": "Write it."}]
FUNCTION = {"name": WRITE.name, "description": WRITE.description, "parameters": WRITE.parameters}
TOOLS = [{"type": "function", "function": FUNCTION}]
ANTHROPIC_TOOLS = [{"name": WRITE.name, "description": WRITE.description, "input_schema": WRITE.parameters}]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 60, "maxLength": 80},
        "size": {"enum": ["S", "M", 3]},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 3},
    },
    "required": ["name", "size", "flags"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "thing", "schema": SCHEMA, "strict": True}}
BEFORE_ANSWER = {
    "qwen3_8": "</think>",
    "glm4_7": "</think>",
    "gemma4_v5": "<channel|>",
    "gptoss": "<|channel|>final<|message|>",
}
LONG = {"path": "long.txt", "content": "".join(f"line {number}\n" for number in range(400))}


def model_for(template):
    cues = {"Saved": BEFORE_ANSWER.get(template, "") + "All done."}
    if template == "qwen3":
        cues["LONG"] = f"<tool_call>\n{json.dumps({'name': 'write', 'arguments': LONG})}\n</tool_call>"
    if template == "qwen3_8":
        cues["SLIP"] = "</think>" + CALLS[template].replace("2024\n</parameter>", "2024")
        cues["DOUBT"] = "</think>" + CALLS[template].partition("2024")[0]
    return scripted_model(THOUGHTS[template] + CALLS[template], template, cues=cues)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    folders = {template: model_for(template) for template in TEMPLATES} | {"random": templated_model("qwen3_8")}
    tables = [f"[models.{name}]\npath = {json.dumps(str(folder))}\n" for name, folder in folders.items()]
    (home / "models.toml").write_text("".join(tables))
    with Server("qwen3", home=home, gated=True) as server:
        yield server


@pytest.fixture(scope="module")
def gpt(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        yield client


def test_a_response_gives_the_models_own_sampling_where_the_request_has_none(gpt):
    response = gpt.responses.create(model="qwen3", input="Hi", max_output_tokens=1, top_p=0.5)
    assert (response.temperature, response.top_p) == (0.6, 0.5)


def deltas_across_a_kill(server, client, **request):
    """Kills the model's runner once the reply is under way."""
    [pid] = [
        it["pid"] for it in server.status()["actors"] if (it["role"], it.get("model")) == ("runner", request["model"])
    ]
    requeued, deltas = len(server.logged("request requeued")), []
    with server.gate(reply=100):
        coming = (it.delta for chunk in client.chat.completions.create(stream=True, **request) for it in chunk.choices)
        while not any(delta.content or delta.tool_calls for delta in deltas):
            deltas.append(next(coming))
        os.kill(pid, signal.SIGKILL)
    deltas += coming
    assert len(server.logged("request requeued")) == requeued + 1
    return deltas


def test_a_runner_killed_in_the_middle_of_a_call_leaves_it_intact(server, gpt):
    messages = [{"role": "user", "content": "A LONG one."}]
    deltas = deltas_across_a_kill(server, gpt, model="qwen3", messages=messages, tools=TOOLS)
    calls = [call for delta in deltas for call in delta.tool_calls or []]
    assert [call.function.name for call in calls if call.id] == ["write"]
    assert json.loads("".join(call.function.arguments or "" for call in calls)) == LONG


def test_a_call_cut_off_by_max_tokens_is_not_passed_off_as_complete(gpt):
    messages = [{"role": "user", "content": "A LONG one."}]
    [choice] = gpt.chat.completions.create(model="qwen3", messages=messages, tools=TOOLS, max_tokens=40).choices
    assert choice.finish_reason == "length"
    assert "line 0" in choice.message.model_dump_json()


def test_a_mended_call_is_run_and_a_malformed_one_is_not_and_each_is_counted(server, gpt):
    def ask(text):
        messages = [{"role": "user", "content": text}]
        return gpt.chat.completions.create(model="qwen3_8", messages=messages, tools=TOOLS).choices[0]

    mended = ask("A SLIP here.")
    assert (mended.finish_reason, json.loads(mended.message.tool_calls[0].function.arguments)) == (
        "tool_calls",
        ARGUMENTS,
    )
    assert ask("A DOUBT here.").finish_reason == "stop"
    assert [line["slips"] for line in server.logged("mended a tool call")] == ["tag"]
    metrics = server.http.get("/metrics").text
    assert all(f'lungfish_{it}_calls_total{{model="qwen3_8"}} 1.0' in metrics for it in ("mended", "malformed"))


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_tool_loop_runs_through_every_dialect(gpt, claude, template):
    request = {"model": template, "max_tokens": 2000, "tools": ANTHROPIC_TOOLS, "thinking": {"type": "adaptive"}}
    with claude.messages.stream(messages=ASK, **request) as stream:
        first = stream.get_final_message()
    thought, call = first.content
    assert (thought.thinking, call.name, call.input, first.stop_reason) == (THOUGHT, "write", ARGUMENTS, "tool_use")

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Saved"}
    history = [*ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = claude.messages.create(messages=history, **request)
    assert (second.content[-1].text, second.stop_reason) == ("All done.", "end_turn")
    assert second.usage.cache_read_input_tokens >= 0.95 * first.usage.input_tokens

    [choice] = gpt.chat.completions.create(model=template, messages=ASK, tools=TOOLS).choices
    assert (choice.message.reasoning_content, choice.finish_reason) == (THOUGHT, "tool_calls")
    assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == [ARGUMENTS]

    with gpt.responses.stream(model=template, input=ASK, tools=[{"type": "function", **FUNCTION}]) as stream:
        reasoning, call = stream.get_final_response().output
    assert (reasoning.type, json.loads(call.arguments)) == ("reasoning", ARGUMENTS)


def test_random_weights_give_valid_json_and_valid_calls_every_time(gpt, claude):
    request = {"model": "random", "messages": ASK, "max_tokens": 2000}
    tools = [{"name": "make", "input_schema": SCHEMA, "strict": True}]
    forced = {"tools": tools, "tool_choice": {"type": "tool", "name": "make"}}
    for seed in range(3):
        reply = gpt.chat.completions.create(response_format=FORMAT, reasoning_effort="none", seed=seed, **request)
        jsonschema.validate(json.loads(reply.choices[0].message.content), SCHEMA)
    message = claude.messages.create(thinking={"type": "enabled", "budget_tokens": 8}, **forced, **request)
    assert [block.type for block in message.content] == ["thinking", "tool_use"]
    jsonschema.validate(message.content[1].input, SCHEMA)


def test_structured_output_is_the_same_across_a_resume(server, gpt):
    schema = {"type": "array", "items": SCHEMA, "minItems": 4, "maxItems": 4}
    request = {"model": "random", "messages": ASK, "reasoning_effort": "none", "seed": 1}
    request["response_format"] = {"type": "json_schema", "json_schema": {"name": "things", "schema": schema}}
    undisturbed = gpt.chat.completions.create(**request).choices[0].message.content
    deltas = deltas_across_a_kill(server, gpt, **request)
    assert "".join(delta.content or "" for delta in deltas) == undisturbed
    jsonschema.validate(json.loads(undisturbed), schema)


def test_a_schema_that_cannot_be_compiled_is_a_400(gpt):
    wrong = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"$ref": "#/nowhere"}}}
    with pytest.raises(openai.BadRequestError, match="cannot be compiled"):
        gpt.chat.completions.create(model="random", messages=ASK, response_format=wrong)
