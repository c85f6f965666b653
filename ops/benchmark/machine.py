"""The machine that is measured, and its programs."""

import argparse
import os
import platform
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil


def executable(name: str) -> Path:
    if not (found := shutil.which(name)):
        raise argparse.ArgumentTypeError(f"{name} is not a program that can be run")
    return Path(found).absolute()


def describe_machine(backend: str) -> str:
    processor = platform.machine()
    with suppress(OSError, IndexError, subprocess.CalledProcessError):
        if backend == "cuda":
            processor = subprocess.check_output(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], text=True)
        elif backend == "metal":
            processor = subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True)
        else:
            processor = Path("/proc/cpuinfo").read_text().split("model name\t:")[1].partition("\n")[0]
    return f"{processor.strip()}, {os.cpu_count()} CPUs, {psutil.virtual_memory().total / 2**30:.0f} GiB"
