"""`lungfish run`, `stop`, `rm` and `logs`, around one server that `run` itself starts."""

import os
import pty
import re
import select
import signal
import subprocess
from types import SimpleNamespace

import httpx
import psutil
import pytest

from lungfish.cli.running import published
from tests.support.cli import command, complaint, variables
from tests.support.hub import Hub
from tests.support.models import tiny_model
from tests.support.server import compile_sources

KEY = "the key"


def repository(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    """Has run two first commands at once, in a folder that is gone by now."""
    compile_sources()
    folder = tmp_path_factory.mktemp("commands")
    home, project = folder / "home", folder / "project"
    home.mkdir()
    project.mkdir()
    (home / "models.toml").write_text(
        "[models.main]\nweights = 'org/main'\naliases = 'first'\ncontext = 600\nsampling.temperature = 0\n"
    )
    with Hub() as hub:
        hub.repos = {"org/main": repository(tiny_model(seed=0)), "org/other": repository(tiny_model(seed=1))}
        environment = variables(folder, **hub.variables, LUNGFISH_PORT=0, LUNGFISH_API_KEY=KEY)

        def start(*arguments, cwd=folder, **streams):
            streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
            return subprocess.Popen(command(*arguments), env=environment, cwd=cwd, text=True, **streams)

        def result(process, text=""):
            output, errors = process.communicate(text)
            return subprocess.CompletedProcess(process.args, process.returncode, output, errors)

        try:
            arguments = ("run", "FIRST", "Hello", "--max-tokens", 8)
            first = list(map(result, [start(*arguments, cwd=project, stdin=subprocess.DEVNULL) for _ in range(2)]))
            project.rmdir()
            assert published(home), first
            with httpx.Client(base_url=published(home)["url"], headers={"x-api-key": KEY}, trust_env=False) as http:
                yield SimpleNamespace(
                    folder=folder,
                    home=home,
                    first=first,
                    http=http,
                    start=start,
                    run=lambda *arguments, text="": result(start(*arguments), text),
                )
        finally:
            if record := published(home):
                os.killpg(record["pid"], signal.SIGKILL)


def reply(user, *texts, system=None):
    """What the API answers to a conversation that begins with the user."""
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    body = {"messages": [{"role": "system", "content": system}] * bool(system) + turns, "max_tokens": 8}
    return user.http.post("/v1/chat/completions", json=body, timeout=120).json()["choices"][0]["message"]["content"]


def states(user):
    return {model["name"]: model["state"] for model in user.http.get("/status").json()["models"]}


def test_two_first_commands_start_one_server_with_the_key_and_say_how_to_stop_it(user):
    assert [each.stdout for each in user.first] == [reply(user, "Hello") + "\n"] * 2
    assert sorted("Stop it with `lungfish stop`" in each.stderr for each in user.first) == [False, True]
    assert all("cut off at --max-tokens" in each.stderr for each in user.first)
    assert user.http.get("/status", headers={"x-api-key": "wrong"}).status_code == 401
    assert KEY not in " ".join(psutil.Process(published(user.home)["pid"]).cmdline())


def test_piped_text_comes_before_a_prompt_that_needs_no_model(user):
    result = user.run("run", "Sum it up.", "--system", "Be brief.", "--max-tokens", 8, text="\ufeffone\r\ntwo\r\n")
    assert result.stdout == reply(user, "one\ntwo\n\nSum it up.", system="Be brief.") + "\n"


def test_a_chat_remembers_its_turns_and_outlives_a_refusal(user):
    ours, theirs = pty.openpty()
    process = user.start("run", "--max-tokens", 8, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)

    def say(text):
        """All that is shown until the next prompt."""
        os.write(ours, text.encode())
        shown = b""
        while not shown.endswith(b"\n>>> "):
            assert select.select([ours], [], [], 120)[0], shown
            shown += os.read(ours, 4096)
        return shown.decode()

    try:
        assert "Chatting with main" in say("")
        assert (first := reply(user, "one")) in say("one\n")
        assert "does not fit in the context" in say("x" * 700 + "\n")
        assert reply(user, "one", first, "two\nlines") in say("two\nlines\n")
        assert "There is no /claer" in say("/claer\n")
        say("/clear\n")
        assert reply(user, "a\n\nb") in say('"""a\n\nb"""\n')
        os.write(ours, b"/bye\n")
        assert process.wait(120) == 0
    finally:
        process.kill()
        os.close(ours)


def test_a_model_is_pulled_by_run_unloaded_by_stop_and_deleted_by_rm(user):
    storage = user.folder / "hf/hub/models--org--other"
    assert user.run("run", "org/other", "Hi", "--max-tokens", 2).returncode == 0
    assert user.run("stop", "First").stdout == "Unloaded main.\n"
    assert states(user) == {"main": "stopped", "org/other": "ready"}
    assert "Run `lungfish stop` first" in complaint(user.run("rm", "first", "--yes"))
    assert user.run("rm", "org/other", text="y\n").returncode == 0
    assert states(user)["org/other"] == "stopped"
    assert not storage.exists()
    assert [model["id"] for model in user.http.get("/v1/models").json()["data"]] == ["main"]


def test_a_mistake_is_never_answered_by_the_default_model(user):
    assert re.search("no chat model named 'mian'.*run \"\" Hello", complaint(user.run("run", "mian", "Hello")))
    assert "opens no folder" in complaint(user.run("run", tiny_model(seed=1), "Hello"))
    assert "no model named 'mian'" in complaint(user.run("stop", "mian"))


def test_stop_ends_every_process_and_the_log_outlasts_them(user):
    supervisor = psutil.Process(published(user.home)["pid"])
    actors = [psutil.Process(actor["pid"]) for actor in user.http.get("/status").json()["actors"] if actor["pid"]]
    assert user.run("stop").stdout.startswith("Stopped the server")
    assert not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in (supervisor, *actors))
    assert user.run("logs").stdout.count("Lungfish is ready") == 1
