"""Watches a server's memory from outside, the same way for every server."""

import contextlib
import shutil
import subprocess
import threading
from collections.abc import Callable

import psutil

INTERVAL = 0.5


class MemoryWatch:
    """On CUDA, the memory in use on the GPU. Elsewhere, the resident size of all the server's processes."""

    def __init__(self, backend: str, pid: Callable[[], int]) -> None:
        self._pid = pid
        self._on_gpu = backend == "cuda" and shutil.which("nvidia-smi")
        self._samples: list[int] = []
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def sample(self) -> int:
        """Takes a sample now, and returns its number."""
        self._samples.append(self._gpu_bytes() if self._on_gpu else self._resident_bytes())
        return len(self._samples) - 1

    def peak(self) -> int:
        self.sample()
        return max(self._samples)

    def growth_since(self, number: int) -> int:
        self.sample()
        return max(self._samples[number:]) - self._samples[number]

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        while not self._stopped.wait(INTERVAL):
            self.sample()

    def _resident_bytes(self) -> int:
        total = 0
        with contextlib.suppress(psutil.Error):  # A process may end between being listed and being read.
            root = psutil.Process(self._pid())
            for process in [root, *root.children(recursive=True)]:
                total += process.memory_info().rss
        return total

    @staticmethod
    def _gpu_bytes() -> int:
        query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        return int(subprocess.check_output(query)) * 2**20
