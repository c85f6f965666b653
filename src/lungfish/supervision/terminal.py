"""Tells a SIGHUP that asks for a restart from one that says that the terminal has closed."""

import os
import signal
import threading
import time

from lungfish.supervision.handover import Handover

_CLOSING_SECONDS = 1.0  # A shell that exits may send the signal a moment before its terminal goes.
_FORGET_SECONDS = 3.0  # A server that outlives its terminal by this long was meant to, as with `disown`.


class Terminal:
    def __init__(self, handover: Handover | None) -> None:
        self.nohup = handover.nohup if handover else signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        self.attached = handover.terminal if handover else _is_open()
        if self.attached:
            threading.Thread(target=self._watch, name="terminal", daemon=True).start()

    def hang_up(self) -> bool:
        """Whether this SIGHUP asks for a restart. If the terminal has closed, exits as any program would."""
        if not self.attached:
            return True
        deadline = time.monotonic() + _CLOSING_SECONDS
        while _is_open():
            if time.monotonic() > deadline:
                return True
            time.sleep(0.05)
        if not self.nohup:
            os._exit(128 + signal.SIGHUP)  # Without a drain, since nothing could be logged.
        return False

    def _watch(self) -> None:
        while _is_open():
            time.sleep(1)
        time.sleep(_FORGET_SECONDS)
        self.attached = False


def _is_open() -> bool:
    try:
        descriptor = os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        return os.isatty(descriptor)
    finally:
        os.close(descriptor)
