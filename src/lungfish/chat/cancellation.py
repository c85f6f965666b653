"""Stops work on a request whose client has gone."""

from contextlib import suppress

import trio


def check_cancelled() -> None:
    """Raises `trio.Cancelled` if the task that started this thread is cancelled. Call it between slices of work."""
    with suppress(RuntimeError):  # No task started this thread.
        trio.from_thread.check_cancelled()
