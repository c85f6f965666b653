"""Places among the actors, which outlive the processes that fill them."""

from dataclasses import dataclass, field

import trio

from lungfish.cluster.seating import Seat
from lungfish.errors import StartupError
from lungfish.messages.control import ActorStatus, ToChild
from lungfish.messages.ends import ActorName, Role
from lungfish.settings import ModelSpec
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
class Crew:
    """Posts that live and die together: the ranks of one copy of a model, or else a single actor."""

    model: ModelSpec | None = None
    posts: list["Post"] = field(default_factory=list)
    restarts: Restarts = field(default_factory=Restarts)
    on_demand: bool = False  # A request asked for its model, so the server can go on without it.
    was_ready: bool = False
    fatal: StartupError | None = None  # What a child said was wrong.
    hiring: trio.CancelScope = field(default_factory=trio.CancelScope)
    closing: bool = False  # Its children are not to be replaced.
    closed: trio.Event = field(default_factory=trio.Event)

    def add(self, name: ActorName, seat: Seat | None = None) -> "Crew":
        self.posts.append(Post(name, self, seat))
        return self

    @property
    def children(self) -> list[Child]:
        return [post.child for post in self.posts if post.child]

    @property
    def steady(self) -> bool:
        return all(post.ready_for > STEADY_SECONDS for post in self.posts)

    def close(self) -> None:
        self.closing = True
        self.hiring.cancel()
        for child in self.children:
            child.kill("stopped")


@dataclass(eq=False)
class Post:
    name: ActorName
    crew: Crew
    seat: Seat | None = None  # Only a runner has one.
    child: Child | None = None
    on_duty: bool = False  # Its child has its orders, and may be linked.
    ready_since: float | None = None

    @property
    def ready(self) -> bool:
        return self.ready_since is not None

    @property
    def ready_for(self) -> float:
        return 0.0 if self.ready_since is None else trio.current_time() - self.ready_since

    @property
    def essential(self) -> bool:
        return self.name.role not in ("persistence", "spare")

    @property
    def worker(self) -> str | None:
        return self.seat.node.worker if self.seat else None

    def send(self, message: ToChild) -> None:
        if self.child:
            self.child.send(message)

    def vacate(self) -> None:
        self.child, self.on_duty, self.ready_since = None, False, None

    def status(self) -> ActorStatus:
        return ActorStatus(
            role=self.name.role,
            pid=self.child.pid if self.child else None,
            restarts=self.crew.restarts.total,
            ready=self.ready,
            model=self.crew.model.name if self.crew.model else None,
            worker=self.worker,
        )
