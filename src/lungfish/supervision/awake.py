"""Keeps a Mac from idle sleep while there is work. Its display still sleeps, and so does a closed laptop."""

import os
from collections.abc import Callable
from subprocess import DEVNULL

import structlog
import trio

from lungfish import macos

log = structlog.get_logger()

_CAFFEINATE = "/usr/bin/caffeinate"
_POLL_SECONDS = 0.5  # Polling costs a request nothing, and a short one starts no process.


async def stay_awake_while(busy: Callable[[], bool]) -> None:
    """Runs until it is cancelled, and returns at once on other systems."""

    async def until(wanted: bool) -> None:
        while busy() != wanted:  # noqa: ASYNC110
            await trio.sleep(_POLL_SECONDS)

    while macos.is_mac():
        await until(True)
        try:
            # With -w it ends with this process, however that dies.
            command = [_CAFFEINATE, "-i", "-w", str(os.getpid())]
            process = await trio.lowlevel.open_process(command, stdin=DEVNULL, stdout=DEVNULL)
        except OSError as error:
            log.warning("this Mac may fall asleep during a request", cause=str(error))
            await until(False)
            continue
        try:
            await until(False)
        finally:
            process.kill()  # It has inherited our indifference to SIGTERM.
            with trio.CancelScope(shield=True):
                await process.wait()
