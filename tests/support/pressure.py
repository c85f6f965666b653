"""Watches a runner's memory from outside, and stands in for other programs that take the machine's."""

import contextlib
import random
import threading

import psutil

from tests.support.models import tiny_model

MIB = 2**20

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
    return tiny_model("llama", num_hidden_layers=8, num_attention_heads=8, num_key_value_heads=8, head_dim=64)


def completion(length, seed, reply=16):
    """A request of exactly `length` tokens, which shares no prefix with another seed's."""
    prompt = "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz ", k=length))
    return {"model": "any", "prompt": prompt, "max_tokens": reply, "temperature": 0}


class OtherPrograms:
    """Start a server with `env`, then say how much memory the other programs leave to its runner."""

    def __init__(self, folder):
        self._folder = folder
        self.env = {"PYTHONPATH": str(folder)}
        (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        self.leave(None)

    def leave(self, size):
        draft = self._folder / "draft"
        draft.write_text("" if size is None else str(size))
        draft.replace(self._folder / "left")


@contextlib.contextmanager
def refusing_memory(pid, beyond):
    """Has the kernel refuse a process more than that on top of what it has."""
    process = psutil.Process(pid)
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
