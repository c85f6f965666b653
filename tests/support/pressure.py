"""Watches a runner's memory from outside, and stands in for other programs that take the machine's."""

import contextlib
import os
import random
import re
import threading
from pathlib import Path

import httpx
import psutil

from tests.support.models import tiny_model
from tests.support.server import wait_until

MIB = 2**20
HEAVY = {"num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 64}

# Python imports this in every process of a server. No real memory is taken, since tests share their machine.
_SITECUSTOMIZE = """
import pathlib, psutil
from lungfish.memory.ceiling import floor

real = psutil.virtual_memory

def virtual_memory():
    memory, left = real(), pathlib.Path(__file__).with_name("left").read_text()
    if not left:
        return memory
    return memory._replace(available=floor(memory.total) + int(left) - psutil.Process().memory_info().rss)

psutil.virtual_memory = virtual_memory
"""


def heavy_model():
    """A model with 32 KiB of KV for each token, and little else."""
    return tiny_model("llama", **HEAVY)


def completion(length, seed, reply=16):
    """A request of exactly `length` tokens, which shares no prefix with another seed's."""
    prompt = "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz ", k=length))
    return {"model": "any", "prompt": prompt, "max_tokens": reply, "temperature": 0}


class OtherPrograms:
    """Start a server with `env`, then say how much memory the other programs leave to its runner."""

    def __init__(self, folder):
        self._folder = folder
        self.env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}
        (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        self.leave(None)

    def leave(self, size):
        draft = self._folder / "draft"
        draft.write_text("" if size is None else str(size))
        draft.replace(self._folder / "left")


@contextlib.contextmanager
def refusing_memory(pid, beyond):
    """Has the kernel refuse a process more than that on top of what it has once it is idle."""
    process = psutil.Process(pid)
    # A runner that is still releasing a sequence holds one layer twice.
    wait_until(lambda: all(psutil.Process(it.id).status() == psutil.STATUS_SLEEPING for it in process.threads()))
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + beyond, before[1]))
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.rlimit(psutil.RLIMIT_AS, before)


@contextlib.contextmanager
def resident_sizes(pid):
    """Gives a list that fills with the process's resident size, every few milliseconds."""
    process, sizes, done = psutil.Process(pid), [], threading.Event()

    def sample():
        while not done.wait(0.002):
            sizes.append(process.memory_info().rss)

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield sizes
    finally:
        done.set()
        thread.join()


class RunnersMemory:
    """In a `with`, samples the resident size of all of a server's runners together, as they come and go."""

    def __init__(self, server):
        self.peak = 0
        self._server = server
        self._runners = {}
        self._done = threading.Event()
        self._threads = [threading.Thread(target=self._find), threading.Thread(target=self._sample)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.join()

    def _find(self):
        """From outside, only the server can tell a runner from its spare."""
        while not self._done.is_set():
            with contextlib.suppress(httpx.HTTPError, psutil.NoSuchProcess):
                for actor in self._server.status()["actors"]:
                    if actor["role"] == "runner" and actor["pid"] not in (None, *self._runners):
                        self._runners[actor["pid"]] = psutil.Process(actor["pid"])
            self._done.wait(0.1)

    def _sample(self):
        while not self._done.wait(0.003):
            total = 0
            for pid, process in list(self._runners.items()):
                try:
                    total += process.memory_info().rss
                except psutil.NoSuchProcess:
                    del self._runners[pid]
            self.peak = max(self.peak, total)


def high_water_mark(pid):
    """The kernel's record of a process's largest resident size, which covers its start too."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])
