import json

import pytest
from structlog.testing import capture_logs

from lungfish.messages.conversation import AssistantTurn, SystemTurn, Thinking, Tool, ToolCall, ToolTurn, UserTurn
from lungfish.settings import ThinkingSettings
from lungfish.tokens import unpack
from tests.support.chat import ARGUMENTS, CALLS, THOUGHTS, WRITE, Model, chat_model, read
from tests.support.scripted import real_template
from tests.support.syntaxes import FAMILIES

SYSTEM, ASK = SystemTurn(text="Be brief."), UserTurn(text="Write it.")
CALL = ToolCall(id="c1", name="write", arguments=json.dumps(ARGUMENTS))
CALLED, RESULT = AssistantTurn(calls=[CALL]), ToolTurn(call_id="c1", text="Written.")
ON, OFF = Thinking(enabled=True), Thinking(enabled=False)
REAL = [template for template, family in FAMILIES.items() if family.prompt is None]
WITHOUT_TOOLS = ("smollm2", "deepseekv3", "deepseekv3_v6")
REWRITE_REPLIES = ("qwen3_coder", "lfm2_2_5", "deepseekv3")


@pytest.mark.parametrize("template", [template for template in REAL if template not in WITHOUT_TOOLS])
def test_a_tool_loop_renders_as_transformers_renders_it(template):
    from transformers.utils.chat_template_utils import render_jinja_template

    model = chat_model(template)
    function = {"name": "write", "description": WRITE.description, "parameters": WRITE.parameters}
    call = {"id": "000000000", "type": "function", "function": {"name": "write", "arguments": ARGUMENTS}}
    messages = [
        {"role": "system", "content": SYSTEM.text},
        {"role": "user", "content": ASK.text},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": RESULT.text, "tool_call_id": call["id"], "name": "write"},
    ]
    config = json.loads((model.spec.path / "tokenizer_config.json").read_text())
    tools = [{"type": "function", "function": function}]
    [expected], _ = render_jinja_template(
        [messages], tools, chat_template=real_template(template), add_generation_prompt=True, **config
    )
    assert unpack(model.admit(SYSTEM, ASK, CALLED, RESULT, tools=[WRITE]).job.prompt) == model.tokens(expected)


@pytest.mark.parametrize("template", [template for template in REAL if template not in REWRITE_REPLIES])
@pytest.mark.parametrize("reminded", [False, True])
def test_a_prompt_and_its_reply_are_a_prefix_of_the_next_prompt(template, reminded):
    model, fields = chat_model(template), {"tools": [WRITE], "thinking": ON}
    reminder = [SystemTurn(text="Mind the time.")] * reminded
    turns, written = [SYSTEM, ASK, *reminder], THOUGHTS[template] + CALLS[template]
    if template.startswith(("mistral", "deepseek")) and "v4" not in template:  # They drop thoughts.
        written, fields["thinking"] = CALLS[template], ON if template.startswith("mistral") else OFF
    if template.startswith("gemma") and not reminded:
        turns += [CALLED, RESULT]
        written = written.removeprefix("<|channel>thought\n")
    reply = read(model.admit(*turns, **fields), written)
    answered = AssistantTurn(thinking=reply.thought, calls=[CALL.model_copy(update={"arguments": reply.calls[0].json})])
    following = model.prompt(*turns, answered, RESULT, *reminder, **fields)
    assert following.startswith(model.prompt(*turns, **fields) + written)
    assert following.count("Mind the time.") == 2 * reminded


@pytest.mark.parametrize("template", ["qwen3", "qwen3_8", "qwen3_5_think", "glm4_7", "nemotron_3_nano"])
def test_with_thinking_off_a_tool_loop_keeps_its_prefix(template):
    model, fields = chat_model(template), {"tools": [WRITE], "thinking": OFF}
    assert model.prompt(ASK, CALLED, RESULT, **fields).startswith(model.prompt(ASK, **fields))


@pytest.mark.parametrize("template", ["qwen3_6", "qwen3_8", "glm4_7", "nemotron_3_nano"])
def test_earlier_thoughts_are_kept_where_the_template_can(template):
    assert "Hmm." in chat_model(template).prompt(ASK, AssistantTurn(thinking="Hmm.", text="Done."), ASK)


@pytest.mark.parametrize("template", ["qwen3", "qwen3_8", "qwen3_thinking_2507", "glm4_7", "gemma4_v10", "gptoss"])
def test_thinking_can_be_turned_off(template):
    model = chat_model(template)
    admitted = model.admit(ASK, thinking=OFF)
    assert model.admit(ASK, thinking=ON).reply_format.opens_with_thought
    assert not admitted.reply_format.opens_with_thought
    assert admitted.reply_format.thought.close in model.prompt(ASK, thinking=OFF).rpartition(ASK.text)[2]


@pytest.mark.parametrize("template", [*CALLS, "mistral", "mistral_v3", "gemma3", "smolvlm"])
def test_an_untidy_conversation_loses_no_turn(template):
    calls = [ToolCall(id="a", name="write", arguments='{"path": "W3'), ToolCall(id="b", name="gone", arguments="")]
    prompt = chat_model(template).prompt(
        *(SystemTurn(text="W0"), SystemTurn(text="W1"), UserTurn(text="W2"), AssistantTurn(text="Both.", calls=calls)),
        *(ToolTurn(call_id="b", text="W5"), ToolTurn(call_id="a", text="W4", is_error=True)),
        *(ToolTurn(call_id="lost", text="W6"), UserTurn(text="W7"), AssistantTurn(text="W8"), SystemTurn(text="W9")),
        tools=[WRITE],
    )
    places = [prompt.index(f"W{number}") for number in range(10)]
    assert places == sorted(places)
    assert "Error: W4" in prompt
    assert WRITE.description in prompt


def test_gemma_has_its_text_before_the_call_and_its_turn_left_open():
    prompt = chat_model("gemma4_v5").prompt(ASK, AssistantTurn(text="Now.", calls=[CALL]), RESULT, tools=[WRITE])
    assert "Now.<|tool_call>" in prompt
    assert prompt.endswith("<tool_response|>")


def test_neither_a_deferred_tool_nor_the_choice_of_tool_changes_the_prompt():
    model, later = chat_model("qwen3"), Tool(name="later", deferred=True)
    first, deferred = model.admit(tools=[WRITE]), model.admit(tools=[later, WRITE])
    barred = model.admit(tools=[WRITE], tool_choice="none")
    assert first.job.prompt == deferred.job.prompt == barred.job.prompt
    assert "later" in deferred.reply_format.tools
    assert list(barred.job.sampling.logit_bias) == model.tokens("<tool_call>")


@pytest.mark.parametrize("template", REAL)
def test_checkpoints_fall_where_later_prompts_agree(template):
    model = chat_model(template)
    job = model.admit(SYSTEM, ASK, tools=[WRITE]).job
    tokens = unpack(job.prompt)
    other = unpack(model.admit(SYSTEM, UserTurn(text="Something else."), tools=[WRITE]).job.prompt)
    later = unpack(model.admit(SYSTEM, ASK, CALLED, RESULT, tools=[WRITE]).job.prompt)
    assert other[: job.system_end] == tokens[: job.system_end]
    assert later[: job.history_end] == tokens[: job.history_end]
    assert WRITE.description in model.text(tokens[: job.system_end])
    assert ASK.text in model.text(tokens[job.system_end : job.history_end])


@pytest.mark.parametrize("template", ["smollm2", "qwen3", "qwen3_8", "gptoss"])
def test_a_reply_can_go_on_from_the_last_turn(template):
    model, turns = chat_model(template), [ASK, AssistantTurn(text="It is")]
    assert model.prompt(*turns, continue_last_turn=True).endswith("It is")
    assert read(model.admit(*turns, continue_last_turn=True), " done.").text == " done."


def test_a_conversation_that_the_template_rejects_is_refused_in_its_words():
    refusal = chat_model("qwen3_8").admit(ASK, template_arguments={"reasoning_effort": "frantic"})
    assert "Unexpected reasoning effort" in refusal.message


@pytest.mark.parametrize(
    ("turns", "tools", "cause"),
    [
        ([SYSTEM, ASK, AssistantTurn(thinking="Hmm.", calls=[CALL]), RESULT, CALLED, RESULT], [WRITE], None),
        ([SYSTEM, ASK, CALLED, RESULT, CALLED, RESULT], [WRITE], "changed turn 3 (assistant)"),
        ([SystemTurn(text="Be long."), ASK, CALLED, RESULT, ASK], [WRITE], "changed turn 1 (system)"),
        ([SYSTEM, ASK, CALLED, RESULT], [], "changed the tools"),
        ([SYSTEM, ASK, AssistantTurn(thinking="Hmm.", calls=[CALL]), RESULT, ASK], [WRITE], "drops old thoughts"),
    ],
)
def test_the_log_says_where_and_why_a_prefix_broke(turns, tools, cause):
    model = Model(chat_model("qwen3").spec.path)
    before = unpack(
        model.admit(SYSTEM, ASK, AssistantTurn(thinking="Hmm.", calls=[CALL]), RESULT, tools=[WRITE]).job.prompt
    )
    with capture_logs() as lines:
        after = unpack(model.admit(*turns, tools=tools).job.prompt)
    assert len(lines) == bool(cause)
    for line in lines:
        assert cause in line["cause"]
        assert line["at_token"] == next(place for place, token in enumerate(before) if token != after[place])


@pytest.mark.parametrize(
    ("thinking", "first", "follow_up"),
    [
        (Thinking(effort="low"), 1024, 512),
        (Thinking(effort="medium"), 4096, 2048),
        (Thinking(effort="high"), 8192, 4096),
        (Thinking(effort="xhigh"), 16384, 8192),
        (Thinking(effort="max"), None, None),
        (Thinking(effort="low", budget=3000), 3000, 3000),
        (Thinking(effort="low", enabled=False), None, None),
        (Thinking(), None, None),
    ],
)
def test_the_budget_follows_the_effort_and_halves_in_a_tool_loop(thinking, first, follow_up):
    for turns, expected in (([ASK], first), ([ASK, CALLED, RESULT, SYSTEM], follow_up)):
        budget = chat_model("qwen3_8").admit(*turns, thinking=thinking).job.constraints.budget
        assert (budget and budget.tokens) == expected


def test_a_model_sets_its_own_budgets_arguments_and_effort_variable():
    own = ThinkingSettings(
        budgets={"max": 100},
        follow_up_share=0.25,
        template_arguments={"reasoning_effort": "low"},
        effort_variable="model_identity",
        effort_values={"max": "Tireless."},
    )
    model, thinking = Model(chat_model("gptoss").spec.path, thinking=own), Thinking(effort="max")
    assert model.admit(ASK, CALLED, RESULT, thinking=thinking).job.constraints.budget.tokens == 25
    assert "Tireless." in model.prompt(thinking=thinking)
    assert "Reasoning: low" in model.prompt(thinking=thinking)
    assert "Reasoning: high" in chat_model("gptoss").prompt(thinking=thinking)


@pytest.mark.parametrize(
    ("template", "member"),
    [("gptoss", {"type": "integer", "enum": [1, 77], "default": 1}), ("gemma4_v5", {"type": "object", "required": 77})],
)
def test_a_schema_that_the_template_trips_over_is_shown_in_the_description(template, member):
    model, odd = chat_model(template), Tool(name="odd", parameters={"type": "object", "properties": {"level": member}})
    prompt = model.prompt(ASK, tools=[WRITE, odd])
    assert json.dumps(odd.parameters) in prompt
    assert json.dumps(WRITE.parameters) not in prompt
    assert model.admit(ASK, tools=[WRITE, odd]).job.system_end > 0


@pytest.mark.parametrize("template", ["gemma3", "mistral", "mistral_medium_3_5", "llama3_1", "llama3_2", "qwen3_8"])
@pytest.mark.parametrize(
    "turns",
    [
        [SYSTEM],
        [SYSTEM, AssistantTurn(text="Hello there."), ASK],
        [SYSTEM, AssistantTurn(text="Now.", calls=[CALL]), RESULT],
        [CALLED, RESULT],
        [SYSTEM, ASK, AssistantTurn(), UserTurn(text="Well?")],
    ],
    ids=["system alone", "greeting", "trimmed history", "call first", "empty answer"],
)
def test_a_history_that_a_strict_template_would_reject_is_rendered_whole(template, turns):
    prompt = chat_model(template).prompt(*turns, tools=[WRITE])
    assert [turn.text for turn in turns if turn.text not in prompt] == []
    assert ("héllo" in prompt) == (RESULT in turns)


@pytest.mark.parametrize("template", ["qwen3", "gptoss"])
def test_a_model_set_not_to_think_does_so_only_when_asked(template):
    plain = chat_model(template)
    quiet = Model(plain.spec.path, thinking=ThinkingSettings(enabled=False))
    assert quiet.prompt() == plain.prompt(thinking=OFF) != plain.prompt()
    for wish in (ON, Thinking(effort="high")):
        assert quiet.prompt(thinking=wish) == plain.prompt(thinking=wish)
