"""A place among the actors, which outlives the processes that fill it."""

from dataclasses import dataclass, field

import trio

from lungfish.messages.control import ActorName, ActorStatus, Assign, Role, ToChild
from lungfish.supervision.child import Child
from lungfish.supervision.policy import STEADY_SECONDS, Restarts

# Persistence is linked to the runners first, so that no order to read finds it without them.
LINKS: tuple[tuple[Role, Role], ...] = (
    ("front", "admission"),
    ("front", "scheduler"),
    ("persistence", "runner"),
    ("scheduler", "runner"),
    ("scheduler", "persistence"),
)


@dataclass(eq=False)
class Post:
    name: ActorName
    assignment: Assign | None = None  # Only a runner has one.
    child: Child | None = None
    restarts: Restarts = field(default_factory=Restarts)
    ready_since: float | None = None
    fatal: str = ""  # What the last child said was wrong.
    closing: bool = False  # Its child is not to be replaced.
    closed: trio.Event = field(default_factory=trio.Event)

    @property
    def model(self) -> str | None:
        return self.assignment.model.name if self.assignment else None

    @property
    def ready(self) -> bool:
        return self.ready_since is not None

    @property
    def essential(self) -> bool:
        return self.name.role not in ("persistence", "spare")

    @property
    def steady(self) -> bool:
        return self.ready_since is not None and trio.current_time() - self.ready_since > STEADY_SECONDS

    def send(self, message: ToChild) -> None:
        if self.child:
            self.child.send(message)

    def close(self) -> None:
        self.closing = True
        if self.child:
            self.child.kill("stopped")

    def status(self) -> ActorStatus:
        pid = self.child.pid if self.child else None
        return ActorStatus(
            role=self.name.role, pid=pid, restarts=self.restarts.total, ready=self.ready, model=self.model
        )
