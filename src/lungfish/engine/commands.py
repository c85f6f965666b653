"""A runner's side of its links: what each command does, and what a new scheduler is told."""

from collections.abc import Callable

import structlog

from lungfish.engine.constraints import Constrainers
from lungfish.engine.loading import LoadedModel
from lungfish.engine.loop import Loop
from lungfish.engine.measure import is_out_of_memory
from lungfish.engine.reporting import Reporter
from lungfish.engine.sequence import Sequence
from lungfish.engine.state import AbsentError, RamTier, State
from lungfish.engine.vision.vision import Vision
from lungfish.messages.bulk import Packed
from lungfish.messages.entry import Entry
from lungfish.messages.job import Shared
from lungfish.messages.runner import (
    Cause,
    Command,
    Drop,
    DropShared,
    Faulted,
    Forget,
    Freed,
    Halt,
    Hello,
    Keep,
    Loaded,
    Missed,
    Parked,
    Plan,
    Reading,
    Release,
    Report,
    Save,
    Start,
    Sync,
)

log = structlog.get_logger()


class Engine:
    """All of it belongs to the one thread that uses MLX."""

    def __init__(self, loaded: LoadedModel, speculation: bool, node: str = "") -> None:
        self.loop = Loop(loaded, speculation, Reporter(self._report, loaded.backend.report_seconds))
        self._to_persistence: Callable[[Packed], None] | None = None
        self._to_scheduler: Callable[[Report], None] | None = None
        self._loaded = loaded
        self._node = node
        drafter = (loaded.drafter.layout, loaded.drafter.setup) if loaded.drafter else None
        self._tier = RamTier(loaded.layout, loaded.setup, drafter)
        self._constrainers = Constrainers(loaded.spec, loaded.gauge.settings.home)
        self._vision = Vision(loaded)
        self._shared: frozenset[Shared] = frozenset()

    def connect(self, to_scheduler: Callable[[Report], None]) -> None:
        loaded = self._loaded
        self._to_scheduler = to_scheduler
        parked = (
            Parked(attempt=attempt, tokens=sequence.keyed_tokens()) for attempt, sequence in self.loop.sequences.items()
        )
        hello = Hello(
            model=loaded.spec.name,
            stamp=loaded.spec.stamp,
            setup=loaded.setup,
            device=self._node + loaded.backend.device,
            compute_path=loaded.backend.compute_path,
            steps=loaded.forward.steps,
            drafter=loaded.drafter.spec.name if loaded.drafter else None,
            reuse=loaded.layout.reuse,
            context_limit=loaded.context_limit,
            positions=loaded.layout.positions,
            ceiling=loaded.gauge.limit,
            reading=self.reading(),
            footprint=loaded.footprint,
            shard=loaded.shard,
            held=self._tier.held(),
            shared=self._shared,
            parked=tuple(parked),
        )
        self._report(hello)

    def disconnect(self) -> None:
        """Parks every sequence, for the next scheduler to take its state."""
        self._to_scheduler = None
        self.loop.land()
        for sequence in self.loop.sequences.values():
            self.loop.halt(sequence)

    def save_to(self, to_persistence: Callable[[Packed], None] | None) -> None:
        """Safe from any thread."""
        self._to_persistence = to_persistence

    def obey(self, command: Command) -> None:
        if not isinstance(command, Plan | Sync):
            self.loop.land()
        match command:
            case Plan():
                self._loaded.gauge.allow(command.slack)
                self.loop.follow(command)
            case Start():
                self._start(command)
            case Halt(attempt=attempt):
                if sequence := self.loop.sequences.get(attempt):
                    self.loop.halt(sequence)
            case Keep(attempt=attempt, entries=entries):
                self._store(self._tier.keep, self.loop.settle(attempt, _end_of(entries)), entries)
            case Forget(attempt=attempt, position=position):
                if sequence := self.loop.sequences.get(attempt):
                    sequence.state.forget(position)
            case Release(attempt=attempt, keep=entries):
                self.loop.settle(attempt, _end_of(entries))
                self._store(self._tier.release, self.loop.remove(attempt), entries)
                self._loaded.gauge.release()
            case Drop(keys=keys):
                self._tier.drop(keys)
                self._loaded.gauge.release()
            case DropShared(names=names):
                if "tables" in names:
                    self._constrainers.drop_tables()
                if "tower" in names:
                    self._vision.drop()
                self._loaded.gauge.release()
                self._expect(self._shared - names)
            case Save(entry=entry, attempt=attempt):
                self._store(self._save, self.loop.settle(attempt, entry.end), (entry,))
            case Sync():
                self._report(Freed())

    def reading(self) -> Reading:
        """Safe from any thread."""
        return self._loaded.gauge.reading()

    def admit(self, packed: Packed) -> None:
        self._report(Loaded(entry=packed.entry, usable=self._tier.admit(packed)))

    def _report(self, report: Report) -> None:
        if self._to_scheduler:
            self._to_scheduler(report)

    def _expect(self, shared: frozenset[Shared]) -> None:
        self._shared = shared
        self._loaded.gauge.expect(self._loaded.footprint.shared(shared & {"tables"}))

    def _start(self, start: Start) -> None:
        # The scheduler leaves out the files of the images that it expects to be restored.
        restored = max((image.end for image in start.job.images if not image.file), default=0)
        self._expect(self._shared | start.job.shared(restored))
        try:
            state = self._restore(start)
        except Exception as error:
            # A device's error or a lost rank is not the request's fault, and ends the process.
            if not (is_out_of_memory(error) and self._loaded.ranks.alone):
                raise
            self._refuse(start, error)
            return
        if state.computed < restored:
            message = "The cached state of this request's images could not be restored. Send it again."
            self._report(Faulted(attempts=(start.attempt,), cause="miss", message=message))
            return
        try:
            sequence = Sequence(start, state, self._constrainers, self._vision, self._loaded.vocabulary)
        except Exception as error:
            self._refuse(start, error)
        else:
            self.loop.add(sequence)
        if not self._loaded.ranks.all_equal(start.attempt in self.loop.sequences):
            raise RuntimeError("a sequence started on some ranks and not on others")

    def _refuse(self, start: Start, error: Exception) -> None:
        log.warning("a sequence could not start", request=start.job.id, exc_info=error)
        cause: Cause = "memory" if is_out_of_memory(error) else "exception"
        self._report(Faulted(attempts=(start.attempt,), cause=cause, message=str(error)))

    def _restore(self, start: Start) -> State:
        """A chain that cannot be used, here or on another rank, is only a miss."""
        state = None
        try:
            state = self._tier.restore(start.restore, start.take, start.reserved)
        except (AbsentError, ValueError) as error:
            log.warning("cached state could not be restored", request=start.job.id, cause=str(error))
            if isinstance(error, AbsentError):
                self._report(Missed(keys=error.keys))
        everywhere = self._loaded.ranks.all_min(state is not None)
        return state if state and everywhere else self._tier.restore(())

    def _store(
        self,
        store: Callable[[State | None, tuple[Entry, ...]], tuple[str, ...]],
        state: State | None,
        entries: tuple[Entry, ...],
    ) -> None:
        try:
            missed = store(state, entries)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            missed = tuple(entry.key for entry in entries)
        if missed:
            self._report(Missed(keys=missed))

    def _save(self, state: State | None, entries: tuple[Entry, ...]) -> tuple[str, ...]:
        [entry] = entries
        # Read once: the links' thread clears it when persistence dies.
        if (send := self._to_persistence) and (packed := self._tier.export(entry, state)):
            send(packed)
            return ()
        return (entry.key,)


def _end_of(entries: tuple[Entry, ...]) -> int:
    return max((entry.end for entry in entries), default=0)
