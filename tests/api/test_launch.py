"""`lungfish launch` against a real server. A stand-in for each client reports how it was started."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from lungfish.cli.agents import AGENTS, Target
from tests.support.cli import complaint, lungfish, variables
from tests.support.models import tiny_model
from tests.support.server import Server
from tests.support.vision import vision_model

KEY = 'a "secret" $key'
STAND_IN = f"""#!{sys.executable}
import json, os, sys
print(json.dumps({{"arguments": sys.argv[1:], "variables": dict(os.environ)}}))
sys.exit(7)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("launch") / "home"
    home.mkdir()
    (home / "models.toml").write_text(
        f"[models.'org/one.5']\npath = '{tiny_model(seed=0)}'\ncontext = 1000\naliases = 'big'\n"
        f"[models.two]\npath = '{tiny_model(seed=1)}'\naliases = 'a small/one?'\n"
        f"[models.vectors]\npath = '{tiny_model(seed=1)}'\ntask = 'embedding'\n"
        f"[models.eyes]\npath = '{vision_model('idefics3')}'\ncontext = 1000\n"
    )
    with Server("org/one.5", home=home, api_key=KEY, env={"HF_HOME": str(home / "hf")}) as server:
        yield server


@pytest.fixture
def programs(tmp_path):
    (tmp_path / "bin").mkdir()
    for name in AGENTS:
        (tmp_path / "bin" / name).write_text(STAND_IN)
        (tmp_path / "bin" / name).chmod(0o755)
    return tmp_path / "bin"


@pytest.fixture
def launch(server, programs, tmp_path):
    def launch(*arguments, **more):
        usual = {"PATH": programs, "LUNGFISH_HOME": server.home, "LUNGFISH_API_KEY": KEY}
        return lungfish(tmp_path, "launch", *arguments, **usual | more)

    return launch


def started(result):
    assert result.returncode == 7, result.stderr
    report = json.loads(result.stdout)
    assert not any("secret" in argument for argument in report["arguments"])
    return report["arguments"], report["variables"]


def codex_settings(arguments):
    assert set(arguments[::2]) == {"-c"}
    return tomllib.loads("\n".join(arguments[1::2]))


def test_claude_code_gets_the_server_in_place_of_the_users_provider(launch, server):
    result = launch(
        "claude", "--", "--print", "a b", "--", "-h", ANTHROPIC_API_KEY="theirs", CLAUDE_CODE_USE_VERTEX="1"
    )
    arguments, given = started(result)
    assert arguments == ["--print", "a b", "--", "-h"]
    assert (given["ANTHROPIC_BASE_URL"], given["ANTHROPIC_AUTH_TOKEN"]) == (server.url, KEY)
    assert given["ANTHROPIC_MODEL"] == given["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == "org/one.5"
    assert (given["CLAUDE_CODE_MAX_CONTEXT_TOKENS"], given["CLAUDE_CODE_MAX_OUTPUT_TOKENS"]) == ("1000", "250")
    assert not {"ANTHROPIC_API_KEY", "CLAUDE_CODE_USE_VERTEX"} & set(given)
    assert "org/one.5 has 1,000" in result.stderr


def test_codex_gets_a_provider_and_the_key_from_the_servers_key_file(launch, server, tmp_path):
    (tmp_path / "key").write_text(KEY)
    result = launch("codex", "--", "exec", "x", LUNGFISH_API_KEY=None, LUNGFISH_API_KEY_FILE=tmp_path / "key")
    arguments, given = started(result)
    settings = codex_settings(arguments[:-2])
    provider = settings["model_providers"][settings["model_provider"]]
    assert (provider["base_url"], given[provider["env_key"]]) == (f"{server.url}/v1", KEY)
    assert provider["http_headers"] == {"lungfish-client": "codex"}
    assert (settings["model"], settings["model_context_window"], arguments[-2:]) == ("org/one.5", 1000, ["exec", "x"])


def test_opencode_gets_one_provider_and_no_file_is_written(launch, server, tmp_path):
    before = set(tmp_path.rglob("*"))
    _, given = started(launch("opencode"))
    config = json.loads(given["OPENCODE_CONFIG_CONTENT"])
    provider = config["provider"]["lungfish"]
    assert (provider["options"]["baseURL"], given[provider["env"][0]]) == (f"{server.url}/v1", KEY)
    assert config["model"] == config["small_model"] == "lungfish/org/one.5"
    assert provider["models"]["org/one.5"]["limit"] == {"context": 1000, "output": 250}
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("client", AGENTS)
def test_what_is_printed_hides_the_key_and_starts_the_client_in_the_same_way(launch, programs, tmp_path, client):
    theirs = {"ANTHROPIC_API_KEY": "theirs"}
    printed = launch(client, "--print", "--", "it's $x", PATH="").stdout
    assert "secret" not in printed
    shell = variables(tmp_path, PATH=programs, LUNGFISH_API_KEY=KEY, **theirs)
    pasted = started(subprocess.run(["/bin/sh", "-c", printed], env=shell, capture_output=True, text=True))
    direct = started(launch(client, "--", "it's $x", **theirs))
    assert pasted[0] == direct[0]
    names = AGENTS[client].invocation(Target("", "", 2, keyed=True, sees=False)).variables
    assert [pasted[1].get(name) for name in names] == [direct[1].get(name) for name in names]


def test_a_model_that_is_not_loaded_is_loaded_to_learn_its_context(launch, server):
    result = launch("claude", "--model", "TWO")
    _, given = started(result)
    assert "Waiting for two" in result.stderr
    [context] = [model["context"] for model in server.status()["models"] if model["name"] == "two"]
    assert (given["ANTHROPIC_MODEL"], given["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]) == ("two", str(context))


def test_aliases_name_the_main_model_and_a_small_one_for_background_work(launch):
    _, given = started(launch("opencode", "--model", "BIG", "--small-model", "a small/one?"))
    config = json.loads(given["OPENCODE_CONFIG_CONTENT"])
    assert (config["model"], config["small_model"]) == ("lungfish/org/one.5", "lungfish/two")
    limits = {name: model["limit"]["context"] for name, model in config["provider"]["lungfish"]["models"].items()}
    assert limits["org/one.5"] == 1000 < limits["two"]


def test_the_small_model_takes_only_the_background_roles():
    small = Target("http://127.0.0.1:1", "small", 8, keyed=False, sees=False)
    target = Target(small.url, "main", 8, keyed=False, sees=False, small=small)
    roles = {name for name, value in AGENTS["claude"].invocation(target).variables.items() if value == "small"}
    assert roles == {"ANTHROPIC_DEFAULT_HAIKU_MODEL", "ANTHROPIC_SMALL_FAST_MODEL"}
    settings = codex_settings(AGENTS["codex"].invocation(target).arguments)
    assert (settings["model"], settings["memories"]) == ("main", {"extract_model": "small"})


def test_the_log_of_a_server_that_was_started_by_hand_has_each_actors_lines(server, tmp_path):
    shown = lungfish(tmp_path, "logs", "-n", 1000, LUNGFISH_HOME=server.home).stdout
    copied = [json.loads(line) for line in shown.splitlines()]
    assert {"front", "runner"} <= {line["role"] for line in copied}
    assert server.logged()[0] in copied


@pytest.mark.parametrize(("model", "sees"), [("eyes", True), ("org/one.5", False)])
def test_the_client_and_the_user_are_told_whether_the_model_sees(launch, model, sees):
    result = launch("opencode", "--model", model)
    settings = json.loads(started(result)[1]["OPENCODE_CONFIG_CONTENT"])["provider"]["lungfish"]["models"][model]
    assert (settings["attachment"], "image" in settings["modalities"]["input"]) == (sees, sees)
    assert f"{model} {'sees' if sees else 'does not see'} images." in result.stderr


@pytest.mark.parametrize(("sees", "features"), [(True, None), (False, {"view_image": False})])
def test_codex_loses_its_tool_for_images_only_where_the_model_does_not_see(sees, features):
    setup = AGENTS["codex"].invocation(Target("http://127.0.0.1:1", "m", 8, keyed=False, sees=sees))
    assert codex_settings(setup.arguments).get("features") == features


@contextlib.contextmanager
def listing(*entries):
    """The URL of a server that only lists these models."""
    body = json.dumps({"data": [{"owned_by": "lungfish", "max_input_tokens": 1000} | it for it in entries]}).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_a_model_of_an_earlier_release_chats_and_does_not_see(launch):
    with listing({"id": "old"}) as url:
        result = launch("claude", "--url", url)
    assert started(result)[1]["ANTHROPIC_MODEL"] == "old"
    assert "old does not see images." in result.stderr


def test_a_default_model_that_does_not_chat_is_passed_over(launch):
    vectors = {"id": "vectors", "task": "embedding"}
    with listing(vectors, {"id": "talker", "task": "chat"}) as url:
        assert started(launch("claude", "--url", url))[1]["ANTHROPIC_MODEL"] == "talker"
    with listing(vectors) as url:
        assert "no chat model" in complaint(launch("claude", "--url", url))


def test_the_server_is_reached_past_a_proxy(launch, server):
    _, given = started(launch("codex", HTTPS_PROXY=server.url, NO_PROXY="a.test, b.test"))
    assert given["no_proxy"] == given["NO_PROXY"] == "a.test,b.test,127.0.0.1"


def test_the_client_has_the_usual_signals(launch, programs):
    (programs / "codex").write_text("#!/bin/sh\nkill -PIPE $$\n")
    assert launch("codex").returncode == -signal.SIGPIPE


def test_each_mistake_is_one_line_with_the_next_step(launch, programs):
    assert "npm i -g @openai/codex" in complaint(launch("codex", PATH=""))
    assert "'claude', 'codex', 'opencode'" in complaint(launch("cursor"))
    assert "one of: org/one.5, two" in complaint(launch("codex", "--model", "three"))
    assert "no chat model named 'vectors'" in complaint(launch("codex", "--model", "vectors"))
    assert "LUNGFISH_API_KEY" in complaint(launch("codex", LUNGFISH_API_KEY="wrong"))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "lungfish serve" in complaint(launch("codex", "--url", f"127.0.0.1:{closed.getsockname()[1]}"))
    (programs / "codex").write_bytes(b"\0")
    assert "Install it again" in launch("codex").stderr.splitlines()[-1]


def test_a_models_name_stays_text_in_each_clients_settings():
    target = Target("http://127.0.0.1:1", 'é "🐟" \\ {env:HOME} {file:x}', 8, keyed=False, sees=False)
    assert codex_settings(AGENTS["codex"].invocation(target).arguments)["model"] == target.model
    text = AGENTS["opencode"].invocation(target).variables["OPENCODE_CONFIG_CONTENT"]
    assert "{env:" not in text
    assert "{file:" not in text
    assert list(json.loads(text)["provider"]["lungfish"]["models"]) == [target.model]


def test_without_a_key_no_client_is_left_to_ask_for_one():
    target = Target("http://127.0.0.1:1", "m", 8, keyed=False, sees=False)
    assert "env_key" not in codex_settings(AGENTS["codex"].invocation(target).arguments)["model_providers"]["lungfish"]
    assert AGENTS["claude"].invocation(target).variables["ANTHROPIC_AUTH_TOKEN"] == "none"


@pytest.mark.parametrize(("context", "compaction"), [(8192, {"auto": False}), (32768, None)])
def test_opencode_does_not_compact_where_that_could_never_make_room(context, compaction):
    setup = AGENTS["opencode"].invocation(Target("http://127.0.0.1:1", "m", context, keyed=False, sees=False))
    assert json.loads(setup.variables["OPENCODE_CONFIG_CONTENT"]).get("compaction") == compaction
