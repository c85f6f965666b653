"""Running `lungfish` as a person would, with nothing of the real home or the real Hugging Face cache."""

import os
import subprocess
import sys


def variables(folder, **more):
    """An environment whose homes are all in `folder`. A None among `more` removes a variable."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith(("LUNGFISH_", "HF_", "XDG_", "SUDO_")) and not name.upper().endswith("_PROXY")
    }
    own = {"HOME": folder, "LUNGFISH_HOME": folder / "home", "HF_HOME": folder / "hf", "HF_HUB_OFFLINE": "1"}
    return {name: str(value) for name, value in (kept | own | more).items() if value is not None}


def command(*arguments):
    return [sys.executable, "-m", "lungfish", *map(str, arguments)]


def lungfish(folder, *arguments, **more):
    return subprocess.run(
        command(*arguments), env=variables(folder, **more), cwd=folder, capture_output=True, text=True
    )


def complaint(result):
    """The one line of a command that failed on a mistake."""
    assert result.returncode == 78, result.stderr
    (line,) = result.stderr.splitlines()
    return line
