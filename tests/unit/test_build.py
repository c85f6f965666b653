import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import lungfish
from lungfish.build import versions


def versions_in(folder):
    command = [sys.executable, "-c", "import lungfish.build; print(lungfish.build.versions())"]
    return subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(folder)}, text=True).strip()


@pytest.mark.parametrize(
    "source", ["actors/runner.py", "engine/backends/cpu/kernels/simd.h", "engine/backends/cuda/kernels/ptx.cuh"]
)
def test_the_build_follows_the_sources_and_not_how_they_were_installed(source, tmp_path):
    # As from a wheel for another machine: no links, and other libraries.
    package = shutil.copytree(
        Path(lungfish.__file__).parent, tmp_path / "lungfish", ignore=shutil.ignore_patterns("*.so")
    )
    assert versions_in(tmp_path) == versions()
    with (package / source).open("a") as file:
        file.write("\n")
    assert versions_in(tmp_path) != versions()
