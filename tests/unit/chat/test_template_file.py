"""The key `chat_template`."""

import json

import pytest

from lungfish.errors import StartupError
from lungfish.messages.conversation import UserTurn
from lungfish.models.template_file import SIZE_LIMIT
from tests.support.chat import Model
from tests.support.scripted import write_tokenizer

SOURCE = "{% for it in messages %}\n«{{ it.role }}» {{ it.content }}{{ eos_token }}\n{% endfor %}\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its own template is broken."""
    write_tokenizer(folder := tmp_path_factory.mktemp("model"), "smollm2")
    (folder / "chat_template.jinja").write_text("{% broken")
    return folder


@pytest.mark.parametrize(
    "content",
    [
        SOURCE.encode(),
        SOURCE.replace("\n", "\r\n").encode("utf-8-sig"),
        SOURCE.encode("utf-16"),
        json.dumps({"chat_template": SOURCE}).encode(),
        json.dumps({"chat_template": [{"name": "default", "template": SOURCE}]}).encode(),
    ],
)
def test_it_takes_the_place_of_the_models_own_however_it_was_saved(tmp_path, folder, content):
    (file := tmp_path / "mine").write_bytes(content)
    assert Model(folder, chat_template=file).prompt(UserTurn(text="Hi")) == "«user» Hi<|im_end|>\n"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (None, "No such file or directory. Check chat_template"),
        (b"", "no Jinja that reads `messages`"),
        (json.dumps({"other": SOURCE}).encode(), "no Jinja that reads `messages`"),
        (b"{{- range .Messages }}{{ .Content }}{{ end }}", "Go template"),
        (b"<!DOCTYPE html>" + SOURCE.encode(), "web page"),
        (b"{% for it in messages %}\n{{ it.role }\n{% endfor %}", "not valid Jinja at line 2"),
        (b"\xe9", "not UTF-8"),
        pytest.param(b" " * (SIZE_LIMIT + 1), "at most 4 MiB", id="large"),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(tmp_path, folder, content, expected):
    file = tmp_path / "mine.jinja"
    if content is not None:
        file.write_bytes(content)
    with pytest.raises(StartupError, match=rf"mine\.jinja.*{expected}"):
        Model(folder, chat_template=file)
