"""`lungfish run`, `stop`, `pull`, `rm` and `logs`, where they need no server."""

import io
import json
import os
import socket
import subprocess
import sys

import pytest
import typer
from huggingface_hub import constants

from lungfish.cli import launch
from lungfish.cli import run as run_command
from lungfish.cli.agents import Target
from lungfish.cli.chat import Chat
from lungfish.cli.logs import logs
from lungfish.cli.pull import pull
from lungfish.cli.rm import rm
from lungfish.cli.running import ServerClient
from lungfish.cli.stop import stop
from lungfish.errors import StartupError
from tests.support.cli import command, complaint, lungfish, variables
from tests.support.hub import model_folder


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("LUNGFISH_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("LUNGFISH_PORT", "0")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "home/logs").mkdir(parents=True)
    return tmp_path / "home"


@pytest.fixture
def cached(tmp_path):
    def cached(id):
        return model_folder(tmp_path / "hub" / f"models--{id.replace('/', '--')}" / "snapshots/abc").parents[1]

    return cached


@pytest.fixture
def typed(monkeypatch, tmp_path):
    """Sets what standard input holds."""
    with (tmp_path / "input").open("w+") as file:
        monkeypatch.setattr(sys, "stdin", file)
        yield (tmp_path / "input").write_bytes


@pytest.mark.parametrize(
    ("answer", "error"), [(b"n\n", typer.Exit), (b"\n", typer.Exit), (b"yet\n", typer.Exit), (b"", StartupError)]
)
def test_rm_deletes_nothing_without_a_yes(home, cached, typed, answer, error):
    storage = cached("org/m")
    typed(answer)
    with pytest.raises(error):
        rm("org/m", home=home)
    assert (storage / "snapshots/abc/model.safetensors").exists()


def test_rm_takes_an_alias_and_leaves_all_that_is_the_users(home, cached, typed, capsys):
    own, storage, unrelated = model_folder(home / "own"), cached("org/m"), cached("org/unrelated")
    (storage / "snapshots/abc/linked").symlink_to(own)
    (home / "models.toml").write_text(
        "[models.m]\nweights = ['org/m', './own']\naliases = 'short'\n"
        "[models.twin]\nweights = 'org/m'\n[models.drafted]\npath = 'own'\ndraft = 'short'"
    )
    typed(b"Yes\r\n")
    rm("SHORT", home=home)
    assert (storage.exists(), unrelated.exists(), (own / "model.safetensors").exists()) == (False, True, True)
    assert "also used by twin, drafted." in capsys.readouterr().out


@pytest.mark.parametrize("name", ["m", "home/own", "./home/own/", "org/linked", ".", "~"])
def test_rm_refuses_a_folder_however_it_is_named(home, tmp_path, name):
    own = model_folder(home / "own")
    (home / "models.toml").write_text("[models.m]\npath = 'own'")
    (tmp_path / "hub").mkdir()
    (tmp_path / "hub/models--org--linked").symlink_to(own)
    with pytest.raises(StartupError, match="leaves it alone"):
        rm(name, yes=True, home=home)
    assert (own / "model.safetensors").exists()


def test_rm_takes_a_head_with_the_last_of_its_weights_and_a_download_that_was_cut_off(home, cached):
    large, small, head = (cached(f"mlx-community/Qwen3.5-9B-{kind}") for kind in ("8bit", "4bit", "MTP-4bit"))
    rm("mlx-community/Qwen3.5-9B-8bit", yes=True, home=home)
    assert (large.exists(), small.exists(), head.exists()) == (False, True, True)
    (small / "snapshots/abc/model.safetensors").unlink()
    rm("qwen3.5-9b", yes=True, home=home)
    assert (small.exists(), head.exists()) == (False, False)
    with pytest.raises(StartupError, match="not downloaded"):
        rm("Qwen3.5-9B", yes=True, home=home)


@pytest.mark.parametrize("key", ["path = 'own'\ndraft = '{}'", "weights = '{}'"])
def test_rm_leaves_a_built_in_head_that_the_user_has_named(home, cached, key):
    storage, head = cached("mlx-community/Qwen3.5-9B-4bit"), cached("mlx-community/Qwen3.5-9B-MTP-4bit")
    (home / "models.toml").write_text("[models.m]\n" + key.format("mlx-community/Qwen3.5-9B-MTP-4bit"))
    rm("Qwen3.5-9B:latest", yes=True, home=home)
    assert (storage.exists(), head.exists()) == (False, True)


def test_rm_names_the_models_whose_template_or_adapter_would_go(home, cached, capsys):
    snapshot = cached("org/m") / "snapshots/abc"
    (snapshot / "chat_template.jinja").symlink_to(home / "a shared blob")
    (home / "models.toml").write_text(
        f"[models.a]\npath = 'own'\nchat_template = '{snapshot}/chat_template.jinja'\n"
        f"[models.b]\npath = 'own'\nadapter = '{snapshot}/adapter'\n"
        "[models.c]\npath = 'own'\nadapter = 'adapter'\nchat_template = 'own.jinja'"
    )
    rm("org/m", yes=True, home=home)
    assert "also used by a, b." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("key", "cause"),
    [("chat_template = 'gone'", "No such file"), ("chat_template = 'cut'", "valid Jinja"), ("adapter = 'a'", "has no")],
)
def test_pull_does_not_call_a_model_ready_whose_template_or_adapter_is_not(home, capsys, key, cause):
    model_folder(home / "own")
    (home / "cut").write_text("{% for it in messages %}")
    (home / "models.toml").write_text(f"[models.m]\npath = 'own'\n{key}")
    pull("m", home=home)
    output, errors = capsys.readouterr()
    assert output.startswith("m is downloaded")
    assert cause in errors


def test_stop_spares_a_program_that_has_a_dead_servers_process_id(home, capsys):
    with socket.socket() as closed, subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        closed.bind(("127.0.0.1", 0))
        record = {"url": f"http://127.0.0.1:{closed.getsockname()[1]}", "pid": other.pid}
        (home / "server.json").write_text(json.dumps(record))
        stop(home=home)
    assert (other.returncode, capsys.readouterr().out) == (0, "No server is running.\n")


def test_the_last_lines_reach_back_into_the_rotated_log_whatever_models_toml_holds(home, capsysbinary):
    with pytest.raises(StartupError, match="There is no log"):
        logs(home=home)
    (home / "models.toml").write_text("[")
    (home / "logs/lungfish.log.1").write_bytes(b"1\n2\n")
    (home / "logs/lungfish.log").write_bytes(b"3\xff\n4\n")
    logs(lines=3, home=home)
    assert capsysbinary.readouterr().out == b"2\n3\xff\n4\n"


def test_a_log_is_followed_through_a_rotation(home, tmp_path):
    (home / "models.toml").write_text("[serve]\nlog_file = 'own.log'")
    (home / "own.log").write_text("an old line\n")
    with subprocess.Popen(command("logs", "-f"), env=variables(tmp_path), stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"an old line\n"
            (home / "own.log").write_text("new\n")
            assert process.stdout.readline() == b"new\n"
        finally:
            process.kill()


def test_launch_starts_a_server_unless_it_only_prints_and_tells_why_that_failed(tmp_path, home):
    with pytest.raises(StartupError, match="No server answers"):
        launch.launch("codex", show=True, home=home)
    (tmp_path / "codex").touch(0o755)
    arguments = ("launch", "codex", "--model", model_folder(tmp_path / "m"))
    result = lungfish(tmp_path, *arguments, PATH=tmp_path, LUNGFISH_PORT=0, LUNGFISH_WORKERS="a:1")
    assert result.returncode == 78
    assert "The server did not start." in result.stderr
    assert "secret" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(("after", "warned"), [(["small"], True), (["main", "small"], False)])
def test_launch_warns_if_the_small_model_pushes_the_main_one_out(monkeypatch, capsys, after, warned):
    loaded = iter([["main"], after])
    monkeypatch.setattr(launch.served, "loaded", lambda _: next(loaded))
    main = Target("http://127.0.0.1:0", "main", 8, keyed=False, sees=False)
    launch._with_small(ServerClient(main.url), main, {"id": "small", "max_input_tokens": 8})
    assert ("take turns" in capsys.readouterr().err) == warned


def test_the_log_tells_why_serve_did_not_start(tmp_path, home):
    line = complaint(lungfish(tmp_path, "serve", "--model", "nosuch", "--port", 0))
    assert (home / "logs/lungfish.log").read_text() == f"{line}\n"


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("qwen3:8b", True),
        ("~/a-b/c", True),
        ("My Model", True),
        ("Why is that?", False),
        ("Hi!", False),
        ("你好", False),
    ],
)
def test_a_lone_argument_is_a_prompt_only_if_it_could_not_be_a_name(home, text, names):
    (home / "models.toml").write_text("[models.m]\npath = 'm'\naliases = 'my model'")
    assert run_command._names_a_model(text, home, None, None) == names


@pytest.mark.parametrize(("words", "piped"), [(None, b""), (None, b"Some text"), (["there"], b"")])
def test_a_prompt_that_is_taken_for_a_name_is_shown_its_form(home, typed, words, piped):
    typed(piped)
    with pytest.raises(StartupError, match='`lungfish run "" Hello`'):
        run_command.run("Hello", words, home=home)


@pytest.mark.parametrize(
    ("content", "expected"),
    [(b" \n", "nothing to answer"), (b"\x89PNG\0", "not text"), (b"x" * (2**24 + 1), "over 16")],
    ids=["blank", "binary", "long"],
)
def test_input_that_cannot_be_answered_starts_no_server(home, typed, content, expected):
    typed(content)
    with pytest.raises(StartupError, match=expected):
        run_command.run(home=home)
    assert not list((home / "logs").iterdir())


def test_only_the_answer_is_piped_on_and_a_terminal_gets_no_escape_from_it(monkeypatch, capsys):
    class Server:
        def events(self, *_):
            for delta in ({"reasoning_content": "Hm."}, {}, {"content": "a\x1b[2J\x9b\tb"}):
                yield {"choices": [{"delta": delta, "finish_reason": None}]}

    Chat(Server(), {}, None).ask("Hi")
    assert capsys.readouterr() == ("a\x1b[2J\x9b\tb\n", "Hm.\n")
    monkeypatch.setattr(sys, "stdout", terminal := io.StringIO())
    terminal.isatty = lambda: True
    Chat(Server(), {}, None).ask("Hi")
    assert terminal.getvalue() == "a[2J\tb\n"
