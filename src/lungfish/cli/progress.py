"""What a command is doing, for a person. It all goes to standard error."""

import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING

from lungfish.sizes import format_size

if TYPE_CHECKING:
    from rich.progress import Progress


def note(text: str) -> None:
    print("lungfish:", text, file=sys.stderr, flush=True)


class Bar(ExitStack):
    """A bar on a terminal, and a line for each tenth elsewhere. Shows nothing until there is a download."""

    _bar: "Progress | None" = None
    _tenths = -1

    def show(self, weights: str, done: int, total: int) -> None:
        if sys.stderr.isatty():
            self._draw(weights.rpartition("/")[2], done, total)
        elif (tenths := 10 * done // max(total, 1)) != self._tenths:
            self._tenths = tenths
            print(f"Downloading {weights}: {10 * tenths}% of {format_size(total)}", file=sys.stderr, flush=True)

    def _draw(self, weights: str, done: int, total: int) -> None:
        if self._bar is None:
            from rich import progress
            from rich.console import Console

            self._bar = self.enter_context(
                progress.Progress(
                    progress.TextColumn("{task.description}", markup=False),
                    progress.BarColumn(),
                    progress.DownloadColumn(binary_units=True),
                    progress.TransferSpeedColumn(),
                    progress.TimeRemainingColumn(),
                    console=Console(stderr=True),
                )
            )
            self._bar.add_task(weights, completed=done, total=total)
        [task] = self._bar.tasks
        # A drafter follows its model, and must not inherit its speed and its time left.
        draw = self._bar.update if task.description == weights else self._bar.reset
        draw(task.id, description=weights, completed=done, total=total)
