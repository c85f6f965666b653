"""What goes wrong, all from outside the server: signals, hang-ups and files."""

import os
import shutil
import signal
import time
from contextlib import suppress
from dataclasses import dataclass

import httpx

from lungfish.cache.files import DRAFT, cache_root
from tests.support.server import wait_until

ROLES = ("runner", "scheduler", "persistence", "admission", "front")
_WEIGHTS = {
    "kill": 8,
    "freeze": 3,
    "pause": 5,
    "disconnect": 7,
    "truncate": 2,
    "flip a bit": 4,
    "overwrite": 2,
    "swap": 1,
    "delete": 2,
    "half-write": 1,
    "delete the folder": 1,
}


@dataclass(frozen=True)
class Fault:
    kind: str
    role: str | None
    started: float
    ended: float


class Saboteur:
    def __init__(self, server, clients, dice):
        self.faults = []
        self._server = server
        self._clients = clients
        self._dice = dice

    def strike(self, spared):
        """Returns once the victim is replaced. A fault that found nothing to hit is not counted."""
        dice, started = self._dice, time.monotonic()
        [kind] = dice.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
        role, luck = dice.choice([role for role in ROLES if role != spared]), dice.random()
        match kind:
            case "kill" | "freeze":
                if not (pid := self._signal(role, luck, signal.SIGKILL if kind == "kill" else signal.SIGSTOP)):
                    return
                wait_until(lambda: self._replaced(role, pid), f"a new {role}")
            case "pause":
                if not (pid := self._signal(role, luck, signal.SIGSTOP)):
                    return
                time.sleep(0.3 * luck)
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)
            case "disconnect":
                role = None
                self._clients[int(luck * len(self._clients))].leave.set()
            case _:
                role = None
                if not self._damage(kind, luck):
                    return
        self.faults.append(Fault(kind, role, started, time.monotonic()))

    def _actors(self, role):
        return [actor for actor in self._server.status()["actors"] if actor["role"] == role]

    def _signal(self, role, luck, number):
        """Runners come and go, as one model makes way for the other."""
        with suppress(IndexError, ProcessLookupError):
            pids = [actor["pid"] for actor in self._actors(role) if actor["pid"]]
            os.kill(pid := pids[int(luck * len(pids))], number)
            return pid
        return None

    def _replaced(self, role, pid):
        with suppress(ProcessLookupError):
            os.kill(pid, 0)
            return False
        with suppress(httpx.TransportError):  # The connection was to the old front.
            actors = self._actors(role)
            return actors and all(actor["ready"] and actor["pid"] not in (pid, None) for actor in actors)
        return False

    def _damage(self, kind, luck):
        root = cache_root(self._server.home)
        try:
            paths = sorted(root.glob("*/*.safetensors"))
            if len(paths) < 2:
                return False
            index = int(luck * len(paths))
            path, data = paths[index], bytearray(paths[index].read_bytes())
            spot = int(luck * 1e9) % max(len(data), 1)
            match kind:
                case "truncate":
                    os.truncate(path, spot)
                case "flip a bit" if data:
                    data[spot] ^= 1
                    path.write_bytes(data)
                case "overwrite":
                    path.write_bytes(data[:spot] + bytes(len(data) - spot))
                case "swap":
                    shutil.copyfile(paths[index - 1], path)
                case "delete":
                    path.unlink()
                case "half-write":
                    path.with_name(DRAFT).write_bytes(data[:spot])
                case "delete the folder":
                    shutil.rmtree(root, ignore_errors=True)
        except FileNotFoundError:
            return False
        return True
