"""Actors that are restarted together, each in a slot that outlives its processes."""

from collections.abc import Awaitable, Callable, Iterable

import trio

from lungfish.cluster.device_slots import DeviceSlot
from lungfish.errors import StartupError, TooEarlyError
from lungfish.link import socket_pair
from lungfish.messages.control import ActorStatus, Drain, Fatal, ToChild
from lungfish.messages.ends import ActorName
from lungfish.settings import ModelSpec
from lungfish.supervision.child import Child
from lungfish.supervision.policy import STEADY_SECONDS, Restarts


class RestartGroup:
    """The ranks of one replica, or else a single actor. When one of them dies, all are replaced."""

    def __init__(
        self,
        actors: dict[ActorName, DeviceSlot | None],
        model: ModelSpec | None = None,
        on_demand: bool = False,
        granted: int | None = None,
    ) -> None:
        self.slots = [Slot(name, self, device) for name, device in actors.items()]
        self.model = model
        self.on_demand = on_demand  # A request asked for its model, so the server can go on without it.
        self.granted = granted  # The memory that the ledger holds for each of its runners to start in.
        self.restarts = Restarts()
        self.was_ready = False
        self.fatal: StartupError | None = None  # Why the latest start failed, if a restart would not help.
        self.failure: str | None = None  # The same, kept through the next attempt. Not one that time may mend.
        self.closing = False  # Its children are not to be replaced.
        self.closed = trio.Event()
        self._attempt = trio.CancelScope()

    @property
    def children(self) -> list[Child]:
        return [slot.child for slot in self.slots if slot.child]

    async def run(self, launch: Callable[[], Awaitable[None]], on_death: Callable[[str], float]) -> None:
        """Restarts until closed. `launch` fills the slots. `on_death` takes the cause, and gives the delay."""
        while not self.closing:
            self.fatal, self._attempt = None, trio.CancelScope()
            with self._attempt:
                try:
                    await launch()
                    await _wait_for_any(child.gone for child in self.children)
                except StartupError as error:
                    self.fatal = error
            self.failure = None if not self.fatal or isinstance(self.fatal, TooEarlyError) else str(self.fatal)
            cause = next((child.cause for child in self.children if child.gone.is_set()), "")
            if all(slot.ready_for > STEADY_SECONDS for slot in self.slots):
                self.restarts.worked()
            for child in self.children:
                child.kill("another rank died")
            for slot in self.slots:
                await slot.vacate()
            if not self.closing:
                await trio.sleep(on_death(str(self.fatal or cause)))
        self.closed.set()

    async def wait_for_imports(self) -> None:
        """Returns once every child stands by, or one has died."""
        for child in self.children:
            await _wait_for_any([child.standing_by, *(each.gone for each in self.children)])

    async def drain(self, seconds: float) -> None:
        self.closing = True
        for slot in self.slots:
            if slot.linked:  # One that is being replaced has no work to finish.
                slot.send(Drain())
                with trio.move_on_after(seconds):
                    await self.closed.wait()
        self.close()

    def close(self) -> None:
        self.closing = True
        self._attempt.cancel()
        for child in self.children:
            child.kill("stopped")


class Slot:
    def __init__(self, name: ActorName, group: RestartGroup, device: DeviceSlot | None) -> None:
        self.name = name
        self.group = group
        self.device = device  # Only a runner has one.
        self.worker = device.node.worker if device else None
        self.gpu = device.device.gpu if device else None
        self.essential = name.role not in ("persistence", "spare")
        self.child: Child | None = None
        self.linked = False
        self._ready_since: float | None = None

    @property
    def ready(self) -> bool:
        return self._ready_since is not None

    @property
    def ready_for(self) -> float:
        return 0.0 if self._ready_since is None else trio.current_time() - self._ready_since

    def fill(self, child: Child) -> None:
        self.child = child

    def link_to(self, peers: Iterable["Slot"]) -> None:
        """Peers that have not come this far will link to this slot when they do."""
        self.linked = True
        for peer in peers:
            if self.child and peer.child and peer.linked:
                ours, theirs = socket_pair()
                self.child.wire(peer.name, ours)
                peer.child.wire(self.name, theirs)

    def on_ready(self) -> None:
        self._ready_since = trio.current_time()
        self.group.was_ready, self.group.failure = True, None

    def on_fatal(self, report: Fatal) -> None:
        kind = TooEarlyError if report.temporary else StartupError
        where = f"On the worker {self.worker}: " if self.worker else ""
        self.group.fatal = self.group.fatal or kind(where + report.message)

    def send(self, message: ToChild) -> None:
        if self.child:
            self.child.send(message)

    async def vacate(self) -> None:
        if self.child:
            await self.child.gone.wait()
        self.child, self.linked, self._ready_since = None, False, None

    def status(self) -> ActorStatus:
        return ActorStatus(
            role=self.name.role,
            pid=self.child.pid if self.child else None,
            restarts=self.group.restarts.total,
            ready=self.ready,
            failure=self.group.failure,
            model=self.group.model.name if self.group.model else None,
            worker=self.worker,
        )


async def _wait_for_any(events: Iterable[trio.Event]) -> None:
    async def wait(event: trio.Event) -> None:
        await event.wait()
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for event in events:
            nursery.start_soon(wait, event)
