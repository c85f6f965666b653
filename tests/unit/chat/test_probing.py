"""What is found out about a template, and what the user is told if that is not enough."""

import json

import pytest
from structlog.testing import capture_logs

from lungfish.cli import doctor
from lungfish.messages.conversation import AssistantTurn, ToolCall, ToolTurn, UserTurn
from tests.support.chat import ARGUMENTS, WRITE, Model, read
from tests.support.hub import model_folder
from tests.support.scripted import real_template, write_tokenizer
from tests.support.syntaxes import FAMILIES

HEADED = """{% for message in messages %}<{{ message.role }}>{{ '<text>' * (message.role == 'assistant') }}
{{ message.content }}{% endfor %}{{ '<assistant>' * add_generation_prompt }}"""


def advice_at_start(folder, template):
    write_tokenizer(folder, "smollm2")
    (folder / "chat_template.jinja").write_text(template)
    with capture_logs() as lines:
        Model(folder)
    return " ".join(line["advice"] for line in lines)


@pytest.mark.parametrize(
    ("template", "causes"),
    [
        (real_template("olmo3_instruct"), ["tool calls"]),
        (real_template("inkling"), ["tool calls", "thoughts"]),
        (HEADED, ["header"]),
        *(
            (real_template(it), [])
            for it in ("qwen3_8", "gptoss", "muse_glimmer", "deepseekv3", "gemma3", "mistral_v2")
        ),
    ],
    ids=lambda it: " ".join(it) if isinstance(it, list) else "",
)
def test_what_cannot_be_read_in_a_reply_is_said_at_start(tmp_path, template, causes):
    advice = advice_at_start(tmp_path, template)
    assert [it for it in ("tool calls", "thoughts", "header") if it in advice] == causes


@pytest.mark.parametrize(("template", "cause"), [(HEADED, "cannot read the header"), ("{% if", "chat template")])
def test_doctor_says_so_too(tmp_path, monkeypatch, capsys, template, cause):
    monkeypatch.setattr(doctor, "_installation", list)
    model_folder(tmp_path / "odd")
    (tmp_path / "odd" / "chat_template.jinja").write_text(template)
    (tmp_path / "models.toml").write_text("[models.m]\npath = 'odd'")
    with pytest.raises(doctor.typer.Exit):
        doctor.doctor(port=0, home=tmp_path)
    assert any(it.startswith("warning") and cause in it for it in capsys.readouterr().out.splitlines())


def test_a_template_that_mlx_lm_has_in_python_shows_and_reads_calls_in_its_own_syntax(tmp_path):
    write_tokenizer(tmp_path, "deepseekv4")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template_type": "deepseek_v32"}))
    model, call = Model(tmp_path), ToolCall(id="c", name="write", arguments=json.dumps(ARGUMENTS))
    turns = UserTurn(text="Write it."), AssistantTurn(calls=[call]), ToolTurn(call_id="c", text="Written.")
    written = FAMILIES["deepseekv4"].write(("write", ARGUMENTS)).replace("tool_calls", "function_calls")
    assert written in model.prompt(*turns, tools=[WRITE])
    [read_back] = read(model.admit(tools=[WRITE]), "</think>" + written).calls
    assert json.loads(read_back.json) == ARGUMENTS
