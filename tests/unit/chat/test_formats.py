"""A reply syntax is one file."""

import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from lungfish.chat import formats
from lungfish.chat.events import Ended
from tests.support.chat import CALLS, WRITE, Model, chat_model, read
from tests.support.constraints import permits
from tests.support.scripted import write_tokenizer

# Several calls may stand between one pair of markers.
TOY = """
from lungfish.chat.grammar import literal
from lungfish.chat.parsing.marks import Head
from lungfish.chat.syntax import Headed


class Toy(Headed):
    pattern = "@calls probe"
    open, close = "@calls", "@end"
    stop_tokens = ("<|endoftext|>",)
    head, call_close = Head(), (";",)
    grouped = True

    def head_rule(self, name):
        return literal(f" {name}")
"""
TEMPLATE = """{{ tools | tojson }}
{% for message in messages %}
{{ message.role }}: {{ message.content }}
{% for call in message.tool_calls %}
@calls {{ call.function.name }}{{ call.function.arguments | tojson }};@end
{% endfor %}
{% endfor %}
"""
ARGUMENTS = {"content": "a", "path": "b"}
CALL = f"write{json.dumps(ARGUMENTS)};"


@pytest.fixture
def toy(tmp_path, monkeypatch):
    (tmp_path / "toy.py").write_text(TOY)
    write_tokenizer(tmp_path, "smollm2")
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(tmp_path)])
    with mock.patch.dict(formats.SYNTAXES, formats.find_syntaxes(), clear=True):
        yield Model(tmp_path)
    del formats.toy, sys.modules[f"{formats.__name__}.toy"]


def test_a_syntax_in_a_new_file_is_recognised(toy):
    admitted = toy.admit(tools=[WRITE])
    assert admitted.reply_format.syntax.endswith("toy.Toy")
    assert set(toy.tokens("<|endoftext|>")) < admitted.job.stop_tokens


def test_a_syntax_in_a_new_file_is_parsed(toy):
    reply = read(toy.admit(tools=[WRITE]), f"Twice. @calls {CALL} {CALL}@end")
    assert (reply.text, reply.ended) == ("Twice.", Ended("tool_use"))
    assert [(call.name, json.loads(call.json)) for call in reply.calls] == [("write", ARGUMENTS)] * 2


@pytest.mark.parametrize(("rest", "complete", "text"), [("write{oops", [True, False], ""), ("<b>", [True], "<b>")])
def test_damage_after_one_call_of_several_leaves_that_call_whole(toy, rest, complete, text):
    reply = read(toy.admit(tools=[WRITE]), f"@calls {CALL} {rest}")
    assert ([call.complete for call in reply.calls], reply.text) == (complete, text)


def test_a_syntax_in_a_new_file_is_constrained(toy):
    admitted, written = toy.admit(tools=[WRITE], tool_choice="required"), f"@calls {CALL}@end"
    assert permits(toy, admitted, written)
    assert not permits(toy, admitted, written.replace("path", "file"))
    assert not permits(toy, admitted, "No need.")


def test_no_syntax_is_named_or_spelled_outside_the_formats():
    syntaxes = formats.SYNTAXES.values()
    found = [chat_model(template).admit(tools=[WRITE]).reply_format for template in CALLS]
    instances = [formats.SYNTAXES[it.syntax](it.variant) for it in found]
    assert set(map(type, instances)) == set(syntaxes)
    markers = [it for one in instances for it in (one.open, one.close, *one.inner_markers, *one.stop_tokens)]
    tags = [re.escape(it) for it in markers if it.startswith("<")]
    words = re.compile("|".join([*tags, *(rf"\b{it.__name__}\b" for it in syntaxes)]), re.IGNORECASE)
    chat = Path(formats.__file__).parents[1]
    files = [*chat.glob("*.py"), *chat.glob("[ps]*/*.py"), *(chat.parent / "messages").glob("*.py")]
    assert [(file.name, word) for file in files for word in words.findall(file.read_text())] == []


def test_the_reader_imports_nothing_that_only_admission_or_the_engine_needs():
    program = (
        "import sys, lungfish.chat.reader;"
        "assert not {'jinja2', 'llguidance', 'mlx', 'mlx_lm', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
