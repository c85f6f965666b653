import json
import pathlib

import jsonschema
import numpy as np
import pydantic
import pytest

from lungfish.chat.budget import GRACE
from lungfish.chat.events import Ended
from lungfish.chat.reader import ReplyReader
from lungfish.engine.constraints import GrammarError
from lungfish.messages.conversation import NamedTool, Thinking, Tool
from tests.support.chat import CALLS, STREAMED, THOUGHTS, WRITE, chat_model, summary
from tests.support.constraints import allowed, constrainers, permits
from tests.support.syntaxes import FAMILIES

SHORT = {"type": "string", "maxLength": 5}
SCHEMA = {
    "type": "object",
    "properties": {
        "text": SHORT | {"minLength": 2},
        "kind": {"enum": ["1", "true", "a b"]},
        "maybe": {"anyOf": [SHORT, {"type": "null"}]},
        "day": {"type": "string", "pattern": "^[0-9]{2}$"},
        "count": {"type": "integer", "minimum": 0, "maximum": 99},
        "mixed": {"type": ["string", "boolean"], "maxLength": 4},
        "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
        "origin": {"$ref": "#/$defs/point"},
    },
    "required": ["text", "count", "origin"],
    "additionalProperties": False,
    "$defs": {
        "point": {"type": "object", "properties": {"x": {"type": "boolean"}, "y": SHORT}, "additionalProperties": False}
    },
}
STRICT = Tool(name="pick", parameters=SCHEMA, strict=True)
LINES = ("one", ".", ".\n", ".\n\n", "\n\n", "!\n\n", "```", "```py\n")


def write_at_random(model, admitted, seed, resume_every=None):
    random, job, tokens = np.random.default_rng(seed), admitted.job, []
    constrainer = constrainers(model).start(job)
    while not tokens or tokens[-1] not in job.stop_tokens:
        assert len(tokens) < 3000
        if resume_every and len(tokens) % resume_every == 0:
            constrainer = constrainers(model).start(job, tokens)
        choices = allowed(constrainer)
        # Mostly ASCII, or a thought would seldom come to the end of a line.
        choices = choices[choices < 128] if choices[0] < 128 and random.random() < 0.5 else choices
        tokens.append(constrainer.accept(int(random.choice(choices))))
    return tokens


def read_tokens(model, admitted, tokens):
    reader = ReplyReader(model.vocabulary, admitted.job, admitted.reply_format)
    return summary(event for token in tokens for event in reader.feed(token))


@pytest.mark.parametrize("template", CALLS)
def test_random_choices_give_valid_output_after_any_thought(template):
    model = chat_model(template)
    admitted = model.admit(output_schema=SCHEMA, thinking=Thinking(enabled=True, budget=4))
    for seed in range(8):
        reply = read_tokens(model, admitted, write_at_random(model, admitted, seed))
        jsonschema.validate(json.loads(reply.text), SCHEMA)


@pytest.mark.parametrize("template", CALLS)
@pytest.mark.parametrize("strict", [True, False])
def test_random_choices_give_a_valid_call_of_the_named_tool(template, strict):
    model, tool = chat_model(template), STRICT.model_copy(update={"strict": strict})
    admitted = model.admit(tools=[WRITE, tool], tool_choice=NamedTool(name="pick"), thinking=Thinking(budget=4))
    for seed in range(8):
        reply = read_tokens(model, admitted, write_at_random(model, admitted, seed))
        assert ([call.name for call in reply.calls], reply.ended) == (["pick"], Ended("tool_use"))
        jsonschema.validate(json.loads(reply.calls[0].json), SCHEMA)


@pytest.mark.parametrize("template", ["qwen3_8", "glm4_7", "gptoss"])
def test_a_resume_at_any_token_changes_nothing(template):
    model = chat_model(template)
    admitted = model.admit(output_schema=SCHEMA, thinking=Thinking(budget=4))
    assert write_at_random(model, admitted, 1, resume_every=1) == write_at_random(model, admitted, 1)


@pytest.mark.parametrize("template", STREAMED)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_grammar_permits_a_models_own_way_of_calling_and_no_other_tool(template, choice):
    model, written = chat_model(template), THOUGHTS[template] + CALLS[template]
    admitted = model.admit(tools=[WRITE.model_copy(update={"strict": True})], tool_choice=choice)
    answer = THOUGHTS[template] + FAMILIES[template].answer.format("No need.")
    assert permits(model, admitted, written)
    assert permits(model, admitted, answer) == (choice == "auto")
    assert not permits(model, admitted, written.replace("write", "erase"))
    assert not permits(model, admitted, written.replace("path", "file"))


@pytest.mark.parametrize("template", STREAMED)
def test_a_tool_that_is_not_strict_stays_free_beside_one_that_is(template):
    model = chat_model(template)
    written = THOUGHTS[template] + CALLS[template].replace("path", "file")
    assert permits(model, model.admit(tools=[WRITE, STRICT]), written)


def test_several_forced_calls_need_the_clients_leave_and_come_to_an_end():
    model, two = chat_model("qwen3"), CALLS["qwen3"] + "\n" + CALLS["qwen3"]
    assert permits(model, model.admit(tools=[WRITE], tool_choice="required"), two)
    assert not permits(model, model.admit(tools=[WRITE], tool_choice="required", parallel_calls=False), two)
    assert not permits(model, model.admit(tools=[WRITE], tool_choice="required"), CALLS["qwen3"] * 9)


def test_with_tools_and_an_output_schema_a_reply_is_a_call_or_the_output():
    model = chat_model("qwen3")
    admitted = model.admit(tools=[WRITE], output_schema={"type": "object"})
    assert [permits(model, admitted, text) for text in (CALLS["qwen3"], '{"a": 1}', "Hello")] == [True, True, False]


class Folder(pydantic.BaseModel, extra="forbid"):
    path: pathlib.Path = pydantic.Field(json_schema_extra={"maxLength": 3})
    parent: "Folder | None" = pydantic.Field(default=None, description="Makes the top of the schema a reference.")


AS_ZOD_WRITES = {
    "type": "object",
    "properties": {
        "record": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": False},
        "format": {"anyOf": [{"not": {}}, SHORT | {"format": "nanoid"}]},
    },
    "required": ["record", "format"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("template", ["qwen3", "qwen3_8", "gemma4_v5"])
@pytest.mark.parametrize("schema", [Folder.model_json_schema(), AS_ZOD_WRITES], ids=["pydantic", "zod"])
def test_schemas_are_enforced_as_their_generators_write_them(template, schema):
    model, tool = chat_model(template), Tool(name="f", parameters=schema, strict=True)
    admitted = model.admit(tools=[tool], tool_choice=NamedTool(name="f"), thinking=Thinking(enabled=False))
    [call] = read_tokens(model, admitted, write_at_random(model, admitted, 0)).calls
    jsonschema.validate(json.loads(call.json), schema)
    assert model.admit(output_schema=schema).job.constraints.grammar


def test_a_pattern_that_looks_ahead_is_passed_over_unless_the_tool_is_strict():
    schema = {"type": "object", "properties": {"to": {"type": "string", "pattern": "^(?!-)[a-z-]+$"}}}
    model, tool = chat_model("qwen3"), Tool(name="f", parameters=schema)
    assert model.admit(tools=[tool], tool_choice="required").job.constraints.grammar
    assert "look-ahead" in model.admit(tools=[tool.model_copy(update={"strict": True})]).message


def test_a_schema_whose_references_multiply_is_refused():
    tree = {"type": "object", "properties": {f"p{number}": {"$ref": "#"} for number in range(60)}}
    assert "longer than" in chat_model("gemma4_v5").admit(tools=[Tool(name="f", parameters=tree, strict=True)]).message


def test_a_token_that_breaks_the_grammar_is_an_error():
    model = chat_model("smollm2")
    with pytest.raises(GrammarError):
        constrainers(model).start(model.admit(output_schema=SCHEMA).job, model.tokens("No"))


def constrain(template, budget, wishes):
    """The text that results when the model would write these tokens, with a resume before each."""
    model = chat_model(template, LINES)
    job, tokens = model.admit(thinking=Thinking(budget=budget)).job, []
    ids = {model.vocabulary.token_bytes(token): token for token in range(model.vocabulary.size)}
    constrainer = constrainers(model).start(job)
    for wish in wishes:
        if len(wishes) < 50:
            constrainer = constrainers(model).start(job, tokens)
        free = constrainer.free_tokens()
        token = ids[wish.encode() if isinstance(wish, str) else wish]
        tokens.append(constrainer.accept(token))
        assert not free or tokens[-1] == token
    return model.text(tokens)


@pytest.mark.parametrize(
    ("wishes", "text"),
    [
        (["one", ".\n", "one", "one", ".\n", "x", "y"], "one.\noneone.\n</think>y"),
        (["one", "one", "one", ".\n\n", "x", "y"], "oneoneone.\n</think>y"),
        (["one", "one", "one", "!\n\n", "x"], "oneoneone\n</think>"),
        (["one", "one", ".\n", "\n", "y"], "oneone.\n</think>y"),
        (["one", "one", ".\n\n", "one", "\n\n", "x"], "oneone.\n\none\n</think>"),
        (["```py\n", "a", "\n", "b", "\n\n", "```", "\n\n", "x"], "```py\na\nb\n\n```\n</think>"),
        (["one", "one", "\n\n", "```py\n", "a", "\n", "b"], "oneone\n\n```py\na\nb"),
        (["one", "</think>", "one", "one", "\n\n", "x"], "one</think>oneone\n\nx"),
    ],
)
def test_past_its_budget_a_thought_closes_on_one_newline_outside_a_fence(wishes, text):
    assert constrain("qwen3_8", 3, wishes) == text


def test_a_thought_closes_regardless_when_its_grace_is_spent():
    text = constrain("qwen3_8", 3, ["```py\n"] + ["a"] * (GRACE + 4))
    assert text == "```py\n" + "a" * (GRACE + 1) + "\n</think>a"


@pytest.mark.parametrize(
    ("template", "last", "ending"),
    [
        ("qwen3_8", [".\n\n", *"bbb"], "a.\n</think>bb"),
        ("glm4_7", [".\n", *"bbb"], "a</think>bbb"),
        ("qwen3_8", [b"\xf0", *"bbb"], "a\n</think>bb"),
    ],
)
def test_a_grace_never_runs_out_on_blank_space_or_inside_a_character(template, last, ending):
    assert constrain(template, 3, ["```py\n", *"a" * GRACE, *last]).endswith(ending)


def test_a_thought_of_nothing_but_blank_lines_is_closed_in_time_too():
    assert constrain("qwen3_8", 3, ["\n\n"] * (3 + GRACE + 1)).count("</think>") == 1


def test_a_budget_applies_only_once_the_model_opens_a_thought():
    assert constrain("qwen3", 1, ["one", "one", "\n\n", "x"]) == "oneone\n\nx"
    assert constrain("qwen3", 1, ["<think>", "\n", "one", "\n\n", "x"]) == "<think>\none\n</think>"


def test_a_thought_closes_as_its_own_template_will_render_it():
    assert constrain("glm4_7", 1, ["one", ".", "\n\n", "x"]) == "one.</think>x"
    opening = ["<|channel|>", *"analysis", "<|message|>"]
    assert constrain("gptoss", 1, [*opening, "one", ".\n\n", *"x" * 12]).endswith("one.\n<|end|><|start|>assistantx")


def test_a_sequence_runs_free_until_its_budget_and_after_its_thought():
    model = chat_model("qwen3_8")
    job = model.admit(thinking=Thinking(budget=100)).job
    assert constrainers(model).start(job, model.tokens("abc")).free_tokens() == 97
    assert constrainers(model).start(job, model.tokens("a</think>")).free_tokens() > job.max_tokens
