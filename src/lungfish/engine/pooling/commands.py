"""A pooling runner's side of its links. It has no prompt cache, so the commands for that never come."""

from collections.abc import Callable

from lungfish.engine.pooling.loading import PoolingModel
from lungfish.engine.pooling.loop import Loop
from lungfish.messages.bulk import Packed
from lungfish.messages.runner import Command, Freed, Halt, Hello, Loaded, Plan, Reading, Release, Report, Start, Sync


class PoolingEngine:
    """All of it belongs to the one thread that uses MLX."""

    def __init__(self, model: PoolingModel, node: str = "") -> None:
        self.loop = Loop(model, self._report)
        self._model = model
        self._node = node
        self._to_scheduler: Callable[[Report], None] | None = None

    def connect(self, to_scheduler: Callable[[Report], None]) -> None:
        model = self._model
        self._to_scheduler = to_scheduler
        hello = Hello(
            model=model.spec.name,
            stamp=model.spec.stamp,
            setup=model.network.setup,
            device=self._node + model.backend.device,
            compute_path=model.backend.compute_path,
            steps=model.network.steps,
            reuse="never",
            context_limit=model.recipe.length,
            positions=model.recipe.positions,
            ceiling=model.gauge.limit,
            reading=self.reading(),
            footprint=model.network.footprint,
        )
        self._report(hello)

    def disconnect(self) -> None:
        """The next scheduler starts each job afresh, so none is parked."""
        self._to_scheduler = None
        for attempt in list(self.loop.sequences):
            self.loop.remove(attempt)
        self._model.gauge.release()

    def obey(self, command: Command) -> None:
        match command:
            case Plan():
                self._model.gauge.allow(command.slack)
                self.loop.follow(command)
            case Start():
                self.loop.start(command)
            case Halt(attempt=attempt):
                self.loop.halt(attempt)
            case Release(attempt=attempt):
                self.loop.remove(attempt)
                self._model.gauge.release()
            case Sync():
                self._report(Freed())

    def reading(self) -> Reading:
        """Safe from any thread."""
        return self._model.gauge.reading()

    def save_to(self, to_persistence: Callable[[Packed], None] | None) -> None:
        """It saves nothing."""

    def admit(self, packed: Packed) -> None:
        self._report(Loaded(entry=packed.entry, usable=False))

    def _report(self, report: Report) -> None:
        if self._to_scheduler:
            self._to_scheduler(report)
