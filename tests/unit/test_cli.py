import dataclasses
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import typer.main

from lungfish import cli
from lungfish.cli import doctor, worker
from lungfish.cli.flags import Flags
from lungfish.cli.running import ServerClient, publishing
from lungfish.cli.serve import prepare
from lungfish.errors import StartupError
from lungfish.logs import LOG_FILE_LIMIT
from lungfish.settings import ModelSpec, Settings
from tests.support.cli import complaint, lungfish
from tests.support.hub import model_folder

MODEL = ModelSpec(name="m", path=Path("/m"))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("LUNGFISH_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("LUNGFISH_HOME", str(tmp_path / "home"))
    (tmp_path / "home").mkdir(0o700)
    return tmp_path / "home"


def commands(command=None, path="lungfish"):
    command = command or typer.main.get_command(cli._application([]))
    yield path, command
    for name, child in getattr(command, "commands", {}).items():
        yield from commands(child, f"{path} {name}")


def test_every_command_has_an_example_of_itself():
    assert [path for path, command in commands() if not re.search(f"Examples?: {path}", command.help)] == []


def test_commands_start_without_the_slow_imports(tmp_path):
    result = lungfish(tmp_path, "--help", PYTHONPROFILEIMPORTTIME="1")
    imported = set(re.findall(r"\| +(\w+)", result.stderr))
    assert "typer" in imported
    assert not imported & {"mlx", "mlx_lm", "transformers", "numpy", "huggingface_hub", "quart", "trio", "structlog"}


def test_every_flag_has_its_variable_and_is_documented():
    page = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    flags = dict(commands())["lungfish serve"].params
    assert len(flags) == len(dataclasses.fields(Flags))
    for flag in flags:
        assert flag.envvar == f"LUNGFISH_{flag.name.upper()}"
        assert f"`{flag.opts[0]}" in page


def test_no_flags_give_the_standard_settings(home):
    assert Flags.parse([]).settings(MODEL) == Settings(model=MODEL, home=home)


def test_a_flag_beats_its_variable_which_beats_the_file(home, monkeypatch):
    (home / "models.toml").write_text('[serve]\nport = 1\nreplicas = 2\nreserve = "3MiB"\nspeculation = false')
    monkeypatch.setenv("LUNGFISH_PORT", "4")
    monkeypatch.setenv("LUNGFISH_REPLICAS", "5")
    settings = Flags.parse(["--port", "6", "--idle-timeout", "1.5m"]).settings(MODEL)
    assert (settings.port, settings.replicas, settings.reserve) == (6, 5, 3 * 2**20)
    assert (settings.speculation, settings.idle_timeout) == (False, 90)


def test_a_list_is_commas_in_a_flag_and_an_array_in_the_file(home):
    (home / "models.toml").write_text('[serve]\nworkers = ["a:1", "b:2"]')
    settings = Flags.parse(["--rdma", "-, rdma_en2"]).settings(MODEL)
    assert (settings.workers, settings.rdma) == (("a:1", "b:2"), ("-", "rdma_en2"))


def test_origins_and_hosts_are_repeated_or_listed_in_a_flag_a_variable_or_the_file(home, monkeypatch):
    def allowed(*arguments):
        settings = Flags.parse(arguments).settings(MODEL)
        return settings.allow_origin, settings.allow_host

    (home / "models.toml").write_text('[serve]\nallow_origin = ["app://a", "HTTP://B/"]\nallow_host = "c"')
    assert allowed() == (("app://a", "http://b"), ("c",))
    monkeypatch.setenv("LUNGFISH_ALLOW_HOST", "d:80, e f,")
    assert allowed() == (("app://a", "http://b"), ("d", "e", "f"))
    flags = ("--allow-origin", "app://g,app://h", "--allow-origin=app://i", "--allow-host", "")
    assert allowed(*flags) == (("app://g", "app://h", "app://i"), ())


@pytest.mark.parametrize("flag", ["--allow-origin", "--allow-host"])
def test_a_star_needs_a_key(flag):
    Flags.parse([flag, "*", "--api-key", "k"]).check_access()
    with pytest.raises(StartupError, match=rf"{flag} '\*' .* Set --api-key"):
        prepare(Flags.parse([flag, "http://named", flag, "*"]))


def test_only_what_was_said_overrides_a_models_entry(monkeypatch):
    monkeypatch.setenv("LUNGFISH_KV_BITS", "8")
    assert Flags.parse(["--no-trust-remote-code"]).model_overrides == {"kv_bits": 8, "trust_remote_code": False}


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--max-running-requests", "0"),
        ("--max-running-requests", "-1"),
        ("--port", "65536"),
        ("--context", "1e3"),
        ("--memory-budget", "lots"),
        ("--memory-budget", "0"),
        ("--disk-cache", "-1GB"),
        ("--kv-bits", "2"),
        ("--heartbeat", "nan"),
        ("--heartbeat", "0"),
        ("--api-key", ""),
        ("--host", ""),
        ("--allow-origin", "localhost:3000"),
        ("--allow-host", "a b"),
        ("--log-format", "xml"),
    ],
)
def test_a_bad_value_names_its_flag(flag, value):
    with pytest.raises(typer.BadParameter) as raised:
        Flags.parse([flag, value])
    assert flag in raised.value.format_message()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("prot = 1", r"serve\.prot is not a key. Did you mean port\?"),
        ("memory_budget = 'lots'", r"serve\.memory_budget: 'lots' is not a size"),
        ("memory_budget = ['1GB']", r"serve\.memory_budget"),
        ("allow_origin = ['app://a', 3000]", r"serve\.allow_origin: '3000'"),
        ("api_key = 'secret'", "Use api_key_file"),
        ("context = 9", r"Put it in \[models.NAME\]"),
    ],
)
def test_a_mistake_in_the_serve_table_names_its_key(home, line, expected):
    (home / "models.toml").write_text(f"[serve]\n{line}")
    with pytest.raises(StartupError, match=expected):
        Flags.parse([])


def test_the_key_may_come_from_a_file_but_never_as_nothing(home):
    (home / "models.toml").write_text("[serve]\napi_key_file = 'key'")
    (home / "key").write_bytes(b"\xef\xbb\xbfsecret\r\n")
    assert Flags.parse([]).key() == "secret"
    (home / "key").write_text("\n")
    with pytest.raises(StartupError, match="API key"):
        Flags.parse([]).key()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["serve", "--port", "x"], "--port"),
        (["serve", "--model", "qwen3.5-9"], "Did you mean Qwen3.5-9B?"),
        (["serve", "--home", "/dev/null/home"], "Cannot write to the home folder"),
        (["service"], "Missing command. See `lungfish service --help`."),
        (["status", "--url", "ftp://x"], "not a server's URL"),
    ],
)
def test_a_mistake_gets_one_line_and_the_configuration_status(tmp_path, arguments, expected):
    assert expected in complaint(lungfish(tmp_path, *arguments))


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path, home):
    (home / "models.toml").write_text('[models."café"]\npath = "gone"', "utf-8")
    assert "caf\\xe9" in lungfish(tmp_path, "models", PYTHONIOENCODING="ascii").stdout


def test_doctor_gives_the_fix_for_each_finding(tmp_path, home):
    (home / "models.toml").write_text("[models.m]\npath = 'gone'")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        sick = lungfish(tmp_path, "doctor", "--port", port)
    assert sick.returncode == 1
    assert re.search(rf"^problem +port +Port {port} is in use.*--port", sick.stdout, re.MULTILINE)
    assert re.search(r"^warning +model +m: .*gone does not exist", sick.stdout, re.MULTILINE)

    model_folder(home / "gone")
    well = lungfish(tmp_path, "doctor", "--port", port)
    assert well.returncode == 0
    subjects = [re.split(" {2,}", line)[1] for line in well.stdout.splitlines()]
    assert subjects == ["back end", "fast path", "settings", "memory", "home", "port"]


@pytest.mark.parametrize(
    ("serve", "expected"),
    [("model = 'nosuch'", "nosuch is not a configured model"), ("model = 'm'", "gone"), ("workers = 'a'", "secret")],
)
def test_doctor_fails_on_settings_that_would_stop_the_server(home, monkeypatch, capsys, serve, expected):
    monkeypatch.setattr(doctor, "_installation", list)
    (home / "models.toml").write_text(f"[serve]\n{serve}\n[models.m]\npath = 'gone'")
    with pytest.raises(typer.Exit) as raised:
        doctor.doctor(port=0, home=home)
    assert raised.value.exit_code == 1
    assert re.search(f"^problem .*{expected}", capsys.readouterr().out, re.MULTILINE)


def test_the_running_server_and_its_key_are_found_even_while_the_file_has_a_mistake(home):
    (home / "models.toml").write_text("[models.m")
    (home / "key").write_text("secret\n")
    with publishing(home, home / "key") as publish:
        publish("http://127.0.0.1:9")
        assert ServerClient.find(home) == ServerClient("http://127.0.0.1:9", "secret")
    with pytest.raises(StartupError, match=r"models\.toml"):
        ServerClient.find(home)


@pytest.mark.parametrize(
    ("host", "expected"),
    [("0.0.0.0", ["10.0.0.2:9", "169.254.1.1:9"]), ("::", ["'[fd00::2]:9'"]), ("10.0.0.2", ["10.0.0.2:9"])],
)
def test_a_workers_hint_names_addresses_that_another_machine_can_reach(monkeypatch, host, expected):
    def entry(address):
        return SimpleNamespace(family=socket.AF_INET6 if ":" in address else socket.AF_INET, address=address)

    interfaces = {"lo0": ["127.0.0.1", "::1"], "en0": ["10.0.0.2", "fe80::1%en0", "fd00::2"], "en2": ["169.254.1.1"]}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {name: map(entry, each) for name, each in interfaces.items()})
    assert re.findall(r"--workers (\S+)", worker._greeting(host, 9, Path("secret"))) == expected


def test_a_log_file_stays_bounded_and_holds_the_newest_lines_of_children(tmp_path):
    log = tmp_path / "logs" / "server.log"
    script = f"""
import pathlib, subprocess, sys, time
from lungfish.logs import send_output_to
log = pathlib.Path(sys.argv[1])
send_output_to(log)
with log.open("r+b") as file:  # It grows in one step, since a rotation loses what is written meanwhile.
    file.seek({3 * LOG_FILE_LIMIT})
    file.write(b"old\\n")
while not log.with_suffix(".log.1").exists() or not log.with_suffix(".log.1").read_text().endswith("old\\n"):
    time.sleep(0.01)
subprocess.run("echo new >&2", shell=True)
"""
    subprocess.run([sys.executable, "-c", script, log], check=True, timeout=60)
    assert log.read_text() == "new\n"
    assert log.with_suffix(".log.1").stat().st_size <= 2 * LOG_FILE_LIMIT
