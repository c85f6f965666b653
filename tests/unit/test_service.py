import os
import plistlib
import shutil
import subprocess
from pathlib import Path

import pytest

from lungfish.service.definition import Service, define
from lungfish.service.launchd import Launchd
from lungfish.service.systemd import Systemd
from tests.support.cli import complaint, lungfish
from tests.support.hub import model_folder

OPS = Path(__file__).parents[2] / "ops"
AWKWARD = ["--model", "/my models/100% $HOME ${X} & <b>", "--adapter", 'it\'s "x" \\n %h', ";", "", "a\nb", "café"]
needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd-analyze is not installed")


def verify(folder, unit, *flags, **more):
    (folder / "lungfish.service").write_text(unit)
    result = subprocess.run(
        ["systemd-analyze", "verify", "--man=no", *flags, folder / "lungfish.service"],
        env=os.environ | {"XDG_RUNTIME_DIR": str(folder)} | more,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result


@needs_systemd
@pytest.mark.parametrize(("ours", "theirs"), [([], ["--user"]), (["--system"], [])])
def test_systemd_accepts_the_unit_without_a_remark(tmp_path, ours, theirs):
    unit = lungfish(tmp_path, "service", "print", "--manager", "systemd", *ours, "--", *AWKWARD, "./relative").stdout
    assert f"WorkingDirectory=-{tmp_path}" in unit
    assert "lungfish.service" not in verify(tmp_path, unit, *theirs).stderr


@needs_systemd
def test_systemd_reads_awkward_arguments_back_as_they_were(tmp_path):
    service = define(AWKWARD, {"LUNGFISH_HOME": "/a b/%h $X"})
    dump = verify(tmp_path, Systemd().render(service), "--user", SYSTEMD_LOG_LEVEL="debug").stdout
    # The dump is in the shell's quoting, and `$$` becomes `$` only when the command is run.
    assert (
        dump.partition("Command Line: ")[2]
        .partition("\n")[0]
        .endswith(
            r'serve --model "/my models/100% \$\$HOME \$\${X} & <b>" --adapter "it'
            + r"""'s \"x\" \\n %h" ";" "" "a\nb" café"""
        )
    )
    assert "Environment: LUNGFISH_HOME=/a b/%h $X\n" in dump


def test_plistlib_reads_awkward_arguments_back_as_they_were(tmp_path):
    agent = plistlib.loads(
        lungfish(tmp_path, "service", "print", "--manager", "launchd", "--", *AWKWARD).stdout.encode()
    )
    assert agent["ProgramArguments"][-len(AWKWARD) - 1 :] == ["serve", *AWKWARD]
    assert agent["KeepAlive"] == {"SuccessfulExit": False}


def test_a_service_keeps_the_origins_and_hosts_that_are_allowed():
    origins = ["--allow-origin", "vscode-webview://*", "--allow-origin", "http://[::1]:*"]
    agent = plistlib.loads(Launchd().render(define(origins, {"LUNGFISH_ALLOW_HOST": "a,b"})).encode())
    assert (agent["ProgramArguments"][-4:], agent["EnvironmentVariables"]["LUNGFISH_ALLOW_HOST"]) == (origins, "a,b")


def test_under_launchd_a_mistake_is_logged_and_not_restarted(tmp_path):
    agent = plistlib.loads(Launchd().render(define(["--model", "/gone"], {"LUNGFISH_HOME": str(tmp_path)})).encode())
    assert subprocess.run(agent["ProgramArguments"], env=agent["EnvironmentVariables"]).returncode == 0
    assert "/gone does not exist" in Path(agent["StandardErrorPath"]).read_text()


@pytest.mark.parametrize("manager", [Systemd(), Launchd()])
@pytest.mark.parametrize(
    ("arguments", "variables"),
    [
        (["--api-key", "s3cret"], {}),
        (["--api-key=s3cret"], {}),
        ([], {"LUNGFISH_API_KEY": "s3cret", "HF_TOKEN": "s3cret"}),
    ],
)
def test_the_key_is_never_in_the_services_file(manager, arguments, variables):
    text = manager.render(define(arguments, variables))
    assert "s3cret" not in text
    assert "LUNGFISH_API_KEY_FILE" in text


@pytest.mark.parametrize("arguments", [["--api-key", ""], ["--api-key="], ["--api-key"]])
def test_an_empty_key_never_makes_a_service_that_is_open_to_all(tmp_path, arguments):
    command = define(arguments, {}).command
    assert "--api-key" in complaint(lungfish(tmp_path, *command[command.index("serve") :]))


@pytest.mark.parametrize(
    ("arguments", "variables", "relative"),
    [
        (["--log-file", "new.log"], {}, True),
        (["--home=new"], {}, True),
        ([], {"HF_HOME": "new"}, True),
        (["--model", "new", "--log-file", "/new.log", "--home", "~/new"], {}, False),
    ],
)
def test_a_path_that_the_server_will_make_is_relative_to_where_it_was_installed(arguments, variables, relative):
    assert define(arguments, variables).directory == (Path.cwd() if relative else None)


@pytest.mark.parametrize(
    ("manager", "path", "barred"),
    [
        (Launchd(), "~/Downloads/lungfish/.venv", True),
        (Launchd(), "/Volumes/SSD/models", True),
        (Launchd(), "~/.lungfish", False),
        (Systemd("me"), "/tmp/model", True),
        (Systemd(), "/tmp/model", False),
    ],
)
def test_a_manager_knows_which_folders_its_services_cannot_open(manager, path, barred):
    assert bool(manager.access_problem(Path(path).expanduser())) == barred


def test_print_checks_nothing_and_writes_nothing(tmp_path):
    arguments = ["--no-such-flag", "--kv-bits", "3", "--system", "--manager", "x", "--help", "--", "--rdma=-,en2"]
    agent = lungfish(tmp_path, "service", "print", "--manager", "launchd", "--", *arguments, "--api-key", "k").stdout
    assert plistlib.loads(agent.encode())["ProgramArguments"][-len(arguments) - 1 :] == ["serve", *arguments]
    assert list(tmp_path.iterdir()) == []


def test_the_files_in_ops_are_what_print_writes():
    def example(program, home):
        return Service((program, "serve"), Path(home), {"LUNGFISH_HOME": home})

    assert (
        (OPS / "lungfish.service")
        .read_text()
        .endswith(Systemd().render(Service(("/usr/bin/env", "lungfish", "serve"), Path())))
    )
    assert (OPS / "local.lungfish.plist").read_text() == Launchd().render(
        example("/Users/USER/.local/bin/lungfish", "/Users/USER/.lungfish")
    )


@pytest.fixture
def managers(tmp_path):
    """Stand-ins for systemctl and launchctl, which note how they were called. Nothing else is on the PATH but rm."""
    folder = tmp_path / "bin"
    folder.mkdir()
    (folder / "rm").symlink_to(shutil.which("rm"))
    for name, answer in {
        "systemctl": "echo ActiveState=failed; echo ExecMainStatus=78",
        "launchctl": 'case "$*" in print*lungfish) exit 113;; esac',
    }.items():
        (folder / name).write_text(f'#!/bin/sh\necho "$*" >> "{tmp_path}/calls"\n{answer}\n')
        (folder / name).chmod(0o755)
    return {"PATH": folder}


@pytest.mark.parametrize(
    ("manager", "file", "start", "state"),
    [
        ("systemd", ".config/systemd/user/lungfish.service", "--user restart", "mistake in its configuration"),
        ("launchd", "Library/LaunchAgents/local.lungfish.plist", "bootstrap gui/", "not loaded"),
    ],
)
def test_a_service_is_installed_reported_and_removed(tmp_path, managers, manager, file, start, state):
    def service(action, *arguments):
        return lungfish(tmp_path, "service", action, "--manager", manager, *arguments, **managers)

    model = model_folder(tmp_path / "model")
    assert service("install", "--", "--model", model, "--port", 0, "--api-key", "s3cret").returncode == 0
    assert str(model) in (tmp_path / file).read_text()
    assert start in (tmp_path / "calls").read_text()
    (key,) = [path for path in tmp_path.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]
    assert key.stat().st_mode & 0o777 == 0o600

    status = service("status")
    assert status.returncode == 3
    assert state in status.stdout
    assert service("uninstall").returncode == 0
    assert not (tmp_path / file).exists()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--kv-bits", "3"], "--kv-bits"),
        (["--model", "/gone"], "/gone does not exist"),
        (["--workers", "127.0.0.1"], "Cannot read the workers' secret"),
        (["--shards", "3"], "cannot be split over 3"),
    ],
)
def test_install_checks_the_arguments_before_it_writes(tmp_path, managers, flags, expected):
    model = model_folder(tmp_path / "model", intermediate_size=64, rms_norm_eps=1e-5)
    arguments = ["service", "install", "--manager", "systemd", "--", "--port", 0, "--model", model, *flags]
    assert expected in complaint(lungfish(tmp_path, *arguments, **managers))
    assert not (tmp_path / ".config").exists()
