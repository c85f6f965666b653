"""Whatever is given as a schema, a request is either refused as invalid or can be answered."""

import random

import pytest

from lungfish.chat import compiler
from lungfish.chat.schema import Schema
from lungfish.messages.conversation import Thinking
from lungfish.messages.refusal import Invalid
from tests.support.chat import CALLS, WRITE, chat_model, read
from tests.support.constraints import allowed, constrainers

SEEDS = 16
OFF = Thinking(enabled=False)
KEYS = ["content", "lines", "path", "a b", "$ref", "<", ""]
TYPES = ["object", "array", "string", "integer", "number", "boolean", "null"]
REFERENCES = ["#", "#/$defs/path", "#/$defs/lines", "#/properties/path", "#/anyOf/0", "#/type", "#gone", "#/gone", ""]
ODD = [
    None,
    True,
    False,
    0,
    -1,
    2,
    1.5,
    1e300,
    2**70,
    "",
    "(",
    "a+",
    "string",
    [],
    [[]],
    [None],
    ["a", 1],
    {},
    {"a": 1},
]
LIMITS = ["minLength", "maxLength", "minItems", "maxItems", "minimum", "maximum", "multipleOf", "minProperties"]
OTHERS = ["const", "enum", "pattern", "format", "default", "description", "nullable", "$id", "$schema", "uniqueItems"]


def any_schema(chance, depth=0):
    """Mostly well formed, since one fault hides all that would come after it."""

    def inner():
        return any_schema(chance, depth + 1) if depth < 3 else {"type": chance.choice(TYPES)}

    def named():
        return {key: inner() for key in chance.sample(KEYS, chance.randint(1, 3))}

    makers = [
        ("type", lambda: chance.choice([*TYPES, chance.sample(TYPES, 2)])),
        ("$ref", lambda: chance.choice(REFERENCES)),
        ("required", lambda: chance.sample(KEYS, 2)),
        *[("properties", named)] * (1 if depth else 4),
        (chance.choice(["$defs", "$defs", "patternProperties"]), named),
        (chance.choice(["items", "additionalProperties", "not"]), inner),
        (chance.choice(["anyOf", "anyOf", "oneOf", "allOf", "prefixItems"]), lambda: [inner(), inner()][depth % 2 :]),
        (chance.choice(LIMITS), lambda: chance.randint(0, 3)),
        (chance.choice(OTHERS), lambda: chance.choice(ODD)),
    ]
    chosen = chance.sample(makers, chance.randint(1, 2 if depth else 3))
    return {keyword: chance.choice(ODD) if chance.random() < 0.08 else make() for keyword, make in chosen}


@pytest.mark.parametrize("template", ["qwen3_8", "gemma4_v5", "gptoss"])
def test_any_schema_is_refused_as_invalid_or_can_be_followed(template):
    model, outcomes = chat_model(template), set()
    for seed in range(SEEDS):
        chance = random.Random(f"{template} {seed}")
        schema = any_schema(chance)
        tool = WRITE.model_copy(update={"parameters": schema})
        strict = tool.model_copy(update={"strict": True})
        [call] = read(model.admit(tools=[tool], thinking=OFF), CALLS[template], cuts=()).calls
        assert call.name == "write"
        for fields in (
            {"output_schema": schema},
            *({"tools": [it], "tool_choice": "required"} for it in (tool, strict)),
        ):
            answer = model.admit(thinking=OFF, **fields)
            outcomes.add(isinstance(answer, Invalid))
            if not isinstance(answer, Invalid):
                constrainer = constrainers(model).start(answer.job)
                for _ in range(40):
                    if constrainer.accept(int(chance.choice(allowed(constrainer)))) in answer.job.stop_tokens:
                        break
    assert outcomes == {True, False}


SELF = {"$ref": "#"}


def holding(member, required=True):
    return {"type": "object", "properties": {"a": member}, "required": ["a"] * required}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "nothing"}, "nothing"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"$ref": "other.json"}, "other.json"),
        ({"type": "object", "properties": 3}, "properties"),
        (holding({"type": "string", "pattern": "("}), "unclosed group"),
        (holding({"type": "integer", "minimum": 2, "maximum": 1}), "Unsatisfiable"),
        (holding({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (holding({"oneOf": [{"type": "number"}, {"type": "integer"}]}), "use anyOf"),
        (SELF, "back to itself"),
        (holding(SELF), "no finite value"),
        (holding({"$ref": ""}), "no finite value"),
        (holding({"type": "array", "items": SELF, "minItems": 1}), "no finite value"),
        (holding({"anyOf": [{"type": "null"}, {"$ref": "#/$defs/b"}]}) | {"$defs": {"b": {"$ref": "#/$defs/b"}}}, "b'"),
        ({"properties": {f"p{number}": {"type": "null"} for number in range(600)}}, "too many optional"),
    ],
)
@pytest.mark.parametrize("template", ["qwen3", "qwen3_8"])
def test_a_schema_that_cannot_be_followed_is_refused_by_name_and_with_its_cause(template, schema, cause):
    model, tool = chat_model(template), WRITE.model_copy(update={"name": "odd", "parameters": schema})
    refusal = model.admit(output_schema=schema)
    assert (refusal.field, cause in refusal.message) == ("output_schema", True)
    assert "'odd'" in model.admit(tools=[WRITE, tool.model_copy(update={"strict": True})]).message
    assert model.admit(tools=[tool]).job


@pytest.mark.parametrize(
    "schema",
    [holding(SELF, required=False), holding({"anyOf": [SELF, {"type": "null"}]}), holding({"items": SELF})],
)
def test_a_schema_may_refer_to_itself_if_a_value_can_end(schema):
    assert chat_model("qwen3").admit(output_schema=schema).job.constraints.grammar


def test_a_schema_that_crashes_or_hangs_the_compiler_costs_only_its_own_request(monkeypatch):
    model = chat_model("qwen3")
    links = {str(number): holding({"$ref": f"#/$defs/{number + 1}"}) for number in range(3000)}
    assert "too deep" in model.admit(output_schema={"$ref": "#/$defs/0", "$defs": links | {"3000": {}}}).message
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "CPU_SECONDS", 0.1)
        patterns = [{"type": "string", "pattern": f"a{number}"} for number in range(100)]
        assert "too long" in model.admit(output_schema={"allOf": patterns}).message
    assert model.admit(output_schema={"type": "null"}).job


def test_a_reference_is_read_as_a_json_pointer():
    root = {"anyOf": [{"type": "null"}], "$defs": {"a b/c": {"type": "string"}}}
    targets = [Schema(root, root).target(it) for it in ("#", "#/anyOf/0", "#/$defs/a%20b~1c", "#anchor", "#/anyOf/1")]
    assert targets == [root, {"type": "null"}, {"type": "string"}, None, None]
