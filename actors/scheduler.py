"""The scheduler: feeds its links to the pure state machine, and carries out what that decides."""

from contextlib import suppress

import structlog
import trio

from lungfish.device import device_kind
from lungfish.errors import StartupError
from lungfish.link import Link
from lungfish.memory.geometry import Config, StartNeeds, start_needs
from lungfish.messages import persistence, runner, scheduler
from lungfish.messages.control import FromChild, ModelFailed, ModelResized, Running
from lungfish.models.drafts import draft_size, required_size
from lungfish.models.weights import read_metadata
from lungfish.scheduling.scheduler import Scheduler
from lungfish.scheduling.shards import Shards
from lungfish.settings import ModelSpec
from lungfish.supervision.actor import Actor

log = structlog.get_logger()

TICK_SECONDS = 0.25


class Links:
    """The scheduler's `World`. What is sent to an absent peer is dropped: its successor is told afresh."""

    def __init__(self, actor: Actor) -> None:
        self.front: Link[scheduler.ToFront, scheduler.FromFront] | None = None
        self.persistence: Link[persistence.Order, persistence.News] | None = None
        self.runners: dict[int, Link[runner.Command, runner.Report]] = {}
        self._actor = actor
        self._rates = actor.settings.home / "prefill-rates"

    @property
    def now(self) -> float:
        return trio.current_time()

    def to_front(self, message: scheduler.ToFront) -> None:
        if self.front:
            self.front.send(message)

    def to_runner(self, runner: int, command: runner.Command) -> None:
        self.runners[runner].send(command)

    def to_persistence(self, order: persistence.Order) -> None:
        if self.persistence:
            self.persistence.send(order)

    def to_supervisor(self, message: FromChild) -> None:
        self._actor.tell(message)

    def weights_on_disk(self, model: ModelSpec) -> int:
        with suppress(OSError):
            return required_size(model)
        return 0

    def rough_start(self, model: ModelSpec) -> StartNeeds:
        config: Config = {}
        with suppress(StartupError):  # Its runner will say what is wrong.
            config = read_metadata(model.path).config
        required = self.weights_on_disk(model)
        optional = draft_size(model) if model.draft and not model.draft.required else 0
        least, most = (
            start_needs(config, size, model.kv_bits, device_kind()) for size in (required, required + optional)
        )
        return StartNeeds(least.least, most.most)

    def recall_rate(self, setup: str) -> float:
        with suppress(OSError, ValueError):
            return float(abs(int((self._rates / setup).read_text()[:9])))
        return 0.0

    def remember_rate(self, setup: str, rate: float) -> None:
        with suppress(OSError):
            self._rates.mkdir(exist_ok=True)
            (self._rates / setup).write_text(str(int(rate)))

    def log(self, event: str, *, warning: bool = False, **facts: object) -> None:
        (log.warning if warning else log.info)(event, **facts)


async def main(actor: Actor) -> None:
    running = await actor.notices.receive()
    assert isinstance(running, Running)
    links = Links(actor)
    shards = Shards(links, actor.settings, running) if actor.settings.shards > 1 else None
    core = shards.scheduler if shards else Scheduler(links, actor.settings, running)
    inbox = shards or core
    due = trio.Event()

    def settle() -> None:
        """The round waits until the messages at hand are read, so that a burst of them costs one."""
        if core.due:
            due.set()

    async def serve_front(link: Link[scheduler.ToFront, scheduler.FromFront]) -> None:
        links.front = link
        async for message in link:
            core.from_front(message)
            settle()
        core.front_gone()
        settle()

    async def serve_runner(link: Link[runner.Command, runner.Report]) -> None:
        links.runners[link.peer.index] = link
        async for message in link:
            inbox.from_runner(link.peer.index, message)
            settle()
            if isinstance(message, runner.Stepped):
                actor.worked()
        inbox.runner_gone(link.peer.index)
        del links.runners[link.peer.index]
        settle()

    async def serve_persistence(link: Link[persistence.Order, persistence.News]) -> None:
        links.persistence = link
        core.disk_linked()
        async for message in link:
            inbox.from_disk(message)
            settle()
        inbox.disk_gone()
        settle()

    async def hear_supervisor() -> None:
        async for notice in actor.notices:
            match notice:
                case ModelFailed():
                    core.model_failed(notice.model, notice.message)
                case ModelResized():
                    core.reload(notice.model)
            settle()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(actor.serve, scheduler.TO_FRONT, serve_front)
        nursery.start_soon(actor.serve, runner.TO_RUNNER, serve_runner)
        nursery.start_soon(actor.serve, persistence.TO_PERSISTENCE, serve_persistence)
        nursery.start_soon(hear_supervisor)
        while not (actor.draining.is_set() and core.flushed):
            with trio.move_on_after(TICK_SECONDS):
                await due.wait()
            due = trio.Event()
            if actor.draining.is_set():
                core.flush()
            core.schedule()
        nursery.cancel_scope.cancel()
