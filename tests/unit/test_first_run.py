"""How `make` finds a Python and makes its environment, with stand-ins for Pythons and for a Mac's tools."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")

# It runs the real check, as a Python of that version and machine would. Making an environment is only recorded.
PYTHON = """#!{real} -IS
import os, platform, sys, ensurepip, venv
if sys.argv[1] == "-m":
    os.makedirs(sys.argv[3] + "/bin")
    os.symlink(sys.argv[0], sys.argv[3] + "/bin/python")
else:
    code, sys.executable, sys.version_info, platform.machine = sys.argv[2], sys.argv[0], {version}, lambda: "{machine}"
    sys.argv = ["-c", *sys.argv[3:]]
    exec(code)
"""


class Machine:
    def __init__(self, folder, system="Darwin", release="15.5", arm64=1):
        self.folder, self.clone = folder, folder / "my clone"
        (self.clone / "ops").mkdir(parents=True)
        shutil.copy(ROOT / "Makefile", self.clone)
        # Without its fixed folders, since the machine that runs this test may have a Python there.
        script = (ROOT / "ops/find-python").read_text().replace(":/opt/", ":/none/").replace(":/Library/", ":/none/")
        (self.clone / "ops/find-python").write_text(script)
        for name, answer in {"uname": system, "sw_vers": release, "sysctl": arm64}.items():
            self._install(f"bin/{name}", f"#!/bin/sh\necho {answer}\n")
        for name in ("sh", "rm", "ln"):
            (folder / "bin" / name).symlink_to(shutil.which(name))

    def _install(self, name, text):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        path.chmod(0o700)
        return path

    def python(self, name, version, machine="arm64"):
        return self._install(name, PYTHON.format(real=Path(sys.executable).resolve(), version=version, machine=machine))

    def make(self, *arguments):
        """The Python that the environment was made with, or the line that says why none was."""
        command = [shutil.which("make"), ".venv/bin/python", *arguments]
        path = f"{self.folder}/bin:{self.folder}/other bin"
        made = subprocess.run(command, cwd=self.clone, env={"PATH": path}, capture_output=True, text=True)
        if made.returncode:
            [line] = [line for line in made.stderr.splitlines() if not line.startswith("make:")]
            return line
        return (self.clone / ".venv/bin/python").resolve()


def test_a_mac_passes_over_old_and_x86_pythons_and_keeps_its_environment_from_icloud(tmp_path):
    mac = Machine(tmp_path)
    mac.python("bin/python3", (3, 9))
    mac.python("bin/python3.12", (3, 12), "x86_64")
    good = mac.python("other bin/python3.12", (3, 12))
    assert mac.make() == good
    assert (mac.clone / ".venv").readlink() == Path("venv.nosync")


def test_linux_takes_any_machine_and_a_plain_folder(tmp_path):
    linux = Machine(tmp_path, system="Linux")
    assert linux.python("bin/python3", (3, 11), "x86_64") == linux.make()
    assert not (linux.clone / ".venv").is_symlink()


@pytest.mark.parametrize(
    ("machine", "advice"),
    [
        ({}, "an arm64 build of Python 3.11 or newer, and none was found. Install one"),
        ({"release": "13.6.1"}, "macOS 14 or newer, and this is 13.6.1"),
        ({"arm64": ""}, "has an Intel processor"),
        ({"system": "Linux"}, "Install it with your package manager"),
    ],
)
def test_what_is_missing_is_said_in_one_line(tmp_path, machine, advice):
    machine = Machine(tmp_path, **machine)
    machine.python("bin/python3", (3, 9))
    assert advice in machine.make()


def test_a_python_that_is_named_is_not_swapped_for_another(tmp_path):
    mac = Machine(tmp_path)
    mac.python("bin/python3", (3, 13))
    mac.python("bin/old", (3, 10))
    named = mac.python("bin/mine", (3, 11))
    assert "old is not that" in mac.make("PYTHON=old")
    assert mac.make("PYTHON=mine") == named
