"""Keeps every post filled and every link wired."""

import itertools
import os
import socket
from functools import partial

import structlog
import trio

from lungfish.errors import StartupError
from lungfish.links.link import socket_pair
from lungfish.messages.control import (
    ActorName,
    ActorStatus,
    Assign,
    Drain,
    Excuse,
    Fatal,
    FromChild,
    Heartbeat,
    ModelFailed,
    Ready,
    Role,
    Roster,
    Running,
    StandingBy,
    StartModel,
    StopModel,
)
from lungfish.settings import ModelSpec, Settings
from lungfish.supervision.child import Child, spawn
from lungfish.supervision.post import LINKS, Post

log = structlog.get_logger()

# A new spare waits this long after the runners are up, so that its imports do not slow the replies being resumed.
SPARE_DELAY = 3.0
FLUSH_SECONDS = 30.0
GRACE_SECONDS = 2.0  # For the front to tell its clients, once the time to drain is up.


class CrashLoopError(Exception):
    """An actor keeps dying before it does anything useful."""


class Supervisor:
    def __init__(self, settings: Settings, listener: socket.socket, nursery: trio.Nursery) -> None:
        self.ready = trio.Event()
        self._settings = settings
        self._listener = listener
        self._nursery = nursery
        self._posts: dict[ActorName, Post] = {}
        self._runner_indexes = itertools.count()

    def start(self) -> None:
        self._start_model(self._settings.model)
        for role in ("admission", "scheduler", "front"):
            self._open(Post(ActorName(role=role)))
        if self._settings.disk_cache:
            self._open(Post(ActorName(role="persistence")))
        self._nursery.start_soon(self._keep_spare)

    async def drain(self) -> None:
        """Lets the front finish its replies, then the scheduler flush the cache. Others are restarted meanwhile."""
        patience: dict[Role, float] = {
            "front": self._settings.drain_timeout + GRACE_SECONDS,
            "scheduler": FLUSH_SECONDS,
        }
        for role, seconds in patience.items():
            for post in self._of(role):
                post.closing = True
                post.send(Drain())
                self._listener.close()
                with trio.move_on_after(seconds):
                    await post.closed.wait()
                post.close()

    def _of(self, role: Role) -> list[Post]:
        return [post for post in self._posts.values() if post.name.role == role]

    def _open(self, post: Post) -> None:
        self._posts[post.name] = post
        self._nursery.start_soon(self._staff, post)

    def _start_model(self, model: ModelSpec) -> None:
        if not any(post.model == model.name and not post.closing for post in self._of("runner")):
            for _ in range(self._settings.replicas):
                name = ActorName(role="runner", index=next(self._runner_indexes))
                self._open(Post(name, Assign(name=name, model=model)))

    def _stop_model(self, model: str) -> None:
        for post in self._of("runner"):
            if post.model == model:
                post.close()

    async def _staff(self, post: Post) -> None:
        """Fills a post, again and again, until it is closed."""
        while not post.closing:
            child = await self._hire(post)
            self._seat(post, child)
            await child.gone.wait()
            if post.steady:
                post.restarts.worked()
            post.child = post.ready_since = None
            if not post.closing:
                await trio.sleep(self._mourn(post, child.cause))
        del self._posts[post.name]
        post.closed.set()
        self._publish()

    async def _hire(self, post: Post) -> Child:
        if not post.assignment:
            return await self._spawn(post.name.role)
        for leaving in [other for other in self._of("runner") if other.closing and other.child]:
            await leaving.closed.wait()
        for spare in self._of("spare"):
            if spare.child and not spare.child.gone.is_set():
                del self._posts[spare.name]
                return spare.child
        return await self._spawn("spare")

    async def _spawn(self, role: Role) -> Child:
        async def live(task_status: trio.TaskStatus[Child]) -> None:
            async with spawn(role, self._settings, self._listener if role == "front" else None) as child:
                task_status.started(child)
                await child.watch(self._settings.heartbeat)

        child = await self._nursery.start(live)
        assert isinstance(child, Child)
        return child

    async def _keep_spare(self) -> None:
        """Keeps one process with its imports done, ready to become a runner."""
        while True:
            await trio.sleep(SPARE_DELAY)
            for spare in self._of("spare"):
                if spare.child and spare.child.gone.is_set():
                    del self._posts[spare.name]
                    self._publish()
            now = trio.current_time()
            settled = all(now - (post.ready_since or now) >= SPARE_DELAY for post in self._of("runner"))
            if settled and not self._of("spare"):
                child = await self._spawn("spare")
                spare = self._posts[ActorName(role="spare")] = Post(ActorName(role="spare"))
                self._seat(spare, child)

    def _seat(self, post: Post, child: Child) -> None:
        post.child, post.fatal = child, ""
        child.listen = partial(self._hear, post)
        if post.closing:
            post.close()
        if post.assignment:
            child.send(post.assignment)
        if post.name.role == "scheduler":
            models = {
                each.model: each.assignment.model for each in self._of("runner") if each.assignment and not each.closing
            }
            child.send(Running(models=tuple(models.values())))
        for one, other in LINKS:
            for pair in itertools.product(self._of(one), self._of(other)):
                if post in pair:
                    _wire(*pair)
        self._publish()

    def _mourn(self, post: Post, cause: str) -> float:
        """Decides what follows a death, and gives the seconds until the restart."""
        cause = post.fatal or cause
        delay = post.restarts.died()
        if post.model not in (None, self._settings.model.name) and (post.fatal or post.restarts.looping):
            assert post.model
            log.error("model cannot be run", model=post.model, cause=cause)
            self._stop_model(post.model)
            for scheduler in self._of("scheduler"):
                scheduler.send(ModelFailed(model=post.model, message=cause))
            return 0.0
        if post.essential and post.fatal and not self.ready.is_set():
            raise StartupError(post.fatal)
        if post.essential and post.restarts.looping:
            raise CrashLoopError(f"The {post.name} died {post.restarts.fruitless} times in a row. Last cause: {cause}")
        log.warning("actor died", actor=str(post.name), cause=cause, restart_in=delay)
        self._publish()
        return delay

    def _hear(self, post: Post, message: FromChild) -> None:
        match message:
            case Heartbeat(worked=True):
                post.restarts.worked()
            case Ready():
                self._became_ready(post)
            case StandingBy() if post.name.role == "spare":
                self._became_ready(post)
            case Fatal(message=text):
                post.fatal = text
            case StartModel(model=model):
                self._start_model(model)
            case StopModel(model=name):
                self._stop_model(name)
            case Excuse(runner=index) if blamed := self._posts.get(ActorName(role="runner", index=index)):
                blamed.restarts.worked()

    def _became_ready(self, post: Post) -> None:
        post.ready_since = trio.current_time()
        if post.assignment:
            post.assignment = post.assignment.model_copy(update={"restarted": True})
        self._publish()
        if all(each.ready for each in self._posts.values() if each.essential):
            self.ready.set()

    def _publish(self) -> None:
        own = ActorStatus(role="supervisor", pid=os.getpid(), restarts=0, ready=True)
        roster = Roster(actors=(own, *(post.status() for post in self._posts.values() if not post.closing)))
        for front in self._of("front"):
            front.send(roster)


def _wire(one: Post, other: Post) -> None:
    if one.child and other.child:
        left, right = socket_pair()
        one.child.wire(other.name, left)
        other.child.wire(one.name, right)
