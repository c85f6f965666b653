"""Keeps every post filled and every link wired."""

import itertools
import os
from collections.abc import Iterable
from functools import partial

import structlog
import trio

from lungfish.cache.files import cache_root, newest_setups
from lungfish.cluster.nodes import free_port
from lungfish.cluster.seating import Seat, shards_of
from lungfish.cluster.start import Brief
from lungfish.errors import StartupError, TooEarlyError
from lungfish.link import socket_pair
from lungfish.messages import control
from lungfish.messages.control import ActorStatus, Assign, FromChild
from lungfish.messages.ends import ActorName, Role
from lungfish.messages.shard import Shard
from lungfish.settings import ModelSpec, Settings
from lungfish.supervision.child import Child
from lungfish.supervision.hiring import Hiring
from lungfish.supervision.post import LINKS, Crew, Post
from lungfish.supervision.remote import RemoteChild

log = structlog.get_logger()

# A new spare waits this long after the runners are up, so that its imports do not slow the replies being resumed.
SPARE_DELAY = 3.0
FLUSH_SECONDS = 30.0
DISK_SECONDS = 5.0  # A disk that hangs must not keep a runner from starting.
GRACE_SECONDS = 2.0  # For the front to tell its clients, once the time to drain is up.

_SPARE = ActorName(role="spare")


class CrashLoopError(Exception):
    """An actor keeps dying before it does anything useful."""


class Supervisor:
    def __init__(self, settings: Settings, seats: list[list[Seat]], hiring: Hiring, nursery: trio.Nursery) -> None:
        self.ready = trio.Event()
        self._settings = settings
        self._seats = seats
        self._hiring = hiring
        self._nursery = nursery
        self._posts: dict[ActorName, Post] = {}
        self._runner_indexes = itertools.count()
        self._groups = itertools.count()

    def start(self) -> None:
        self._start_model(self._settings.model, on_demand=False)
        roles: list[Role] = ["admission", "scheduler", "front", "persistence"]
        for role in roles if self._settings.disk_cache else roles[:-1]:
            self._open(Crew().add(ActorName(role=role)))
        # A process is tied to one GPU as it starts, so a machine with several keeps no spare.
        if self._seats[0][0].device.gpu is None:
            self._nursery.start_soon(self._keep_spare)

    async def drain(self) -> None:
        """Lets the front finish its replies, then the scheduler flush the cache. Others are restarted meanwhile."""
        patience: dict[Role, float] = {
            "front": self._settings.drain_timeout + GRACE_SECONDS,
            "scheduler": FLUSH_SECONDS,
        }
        for role, seconds in patience.items():
            for post in self._of(role):
                post.crew.closing = True
                # One that is being replaced has nothing in hand.
                if post.on_duty:
                    post.send(control.Drain())
                    with trio.move_on_after(seconds):
                        await post.crew.closed.wait()
                post.crew.close()

    def _of(self, role: Role) -> list[Post]:
        return [post for post in self._posts.values() if post.name.role == role]

    def _running(self) -> dict[str, ModelSpec]:
        return {
            model.name: model for post in self._of("runner") if (model := post.crew.model) and not post.crew.closing
        }

    def _open(self, crew: Crew) -> None:
        self._posts |= {post.name: post for post in crew.posts}
        self._nursery.start_soon(self._staff, crew)

    def _start_model(self, model: ModelSpec, on_demand: bool) -> None:
        if model.name in self._running():
            return
        for seats in self._seats:
            crew = Crew(model, on_demand=on_demand)
            for seat in seats:
                crew.add(ActorName(role="runner", index=next(self._runner_indexes)), seat)
            self._open(crew)

    def _stop_model(self, name: str) -> None:
        for post in self._of("runner"):
            if post.crew.model and post.crew.model.name == name:
                post.crew.close()

    async def _staff(self, crew: Crew) -> None:
        """Fills a crew's posts, again and again, until it is closed."""
        brief = None
        while not crew.closing:
            crew.fatal, crew.hiring = None, trio.CancelScope()
            with crew.hiring:
                try:
                    brief = brief or (await self._hiring.brief(crew.model) if crew.model else None)
                    await self._fill(crew, brief)
                    await _first(child.gone for child in crew.children)
                except StartupError as error:
                    crew.fatal = error
            cause = next((child.cause for child in crew.children if child.gone.is_set()), "")
            if crew.steady:
                crew.restarts.worked()
            for child in crew.children:
                child.kill("another rank died")
            for post in crew.posts:
                await _first([post.child.gone] if post.child else [])
                post.vacate()
            if not crew.closing:
                await trio.sleep(self._mourn(crew, str(crew.fatal or cause)))
        for post in crew.posts:
            del self._posts[post.name]
        crew.closed.set()
        self._publish()

    async def _cached_setups(self) -> tuple[str, ...]:
        with trio.move_on_after(DISK_SECONDS):
            root = cache_root(self._settings.home)
            return await trio.to_thread.run_sync(newest_setups, root, abandon_on_cancel=True)
        return ()

    async def _fill(self, crew: Crew, brief: Brief | None) -> None:
        setups = await self._cached_setups() if crew.model else ()
        # The workers first, so that nothing here is held while one of them is out of reach.
        for post in sorted(crew.posts, key=lambda post: not post.worker):
            self._seat(post, await self._hire(post, brief))
        shards: list[Shard] | list[None] = [None]
        if brief and brief.split:
            # Ranks wait for each other inside MLX, where they send no heartbeats, so all set out together.
            for child in crew.children:
                await _first([child.standing_by, *(each.gone for each in crew.children)])
            ports = [child.port if isinstance(child, RemoteChild) else free_port() for child in crew.children]
            shards = shards_of([post.seat for post in crew.posts if post.seat], ports, brief.split, next(self._groups))
        for post, shard in zip(crew.posts, shards, strict=True):
            if crew.model:
                node = f"{post.worker}/" if post.worker else ""
                order = Assign(
                    name=post.name, model=crew.model, node=node, shard=shard, restarted=crew.was_ready, setups=setups
                )
                post.send(order)
            elif post.name.role == "scheduler":
                post.send(control.Running(models=tuple(self._running().values()), restarted=self.ready.is_set()))
            self._link(post)

    async def _hire(self, post: Post, brief: Brief | None) -> Child:
        if not (post.seat and brief):
            return await self._hiring.local(post.name.role)
        for leaving in [other.crew for other in self._of("runner") if other.crew.closing]:
            await leaving.closed.wait()
        if post.worker:
            return await self._hiring.remote(post.seat, brief)
        if (spare := self._posts.pop(_SPARE, None)) and spare.child and not spare.child.gone.is_set():
            return spare.child
        return await self._hiring.local("spare", post.seat.device.gpu)

    async def _keep_spare(self) -> None:
        """Keeps one process with its imports done, ready to become a runner."""
        while True:
            await trio.sleep(SPARE_DELAY / 3)
            if (spare := self._posts.get(_SPARE)) and spare.child and spare.child.gone.is_set():
                del self._posts[_SPARE]
                self._publish()
                await trio.sleep(SPARE_DELAY)
            elif not spare and all(post.ready_for >= SPARE_DELAY for post in self._of("runner") if not post.worker):
                child = await self._hiring.local("spare")
                [self._posts[_SPARE]] = Crew().add(_SPARE).posts
                self._seat(self._posts[_SPARE], child)

    def _seat(self, post: Post, child: Child) -> None:
        post.child = child
        child.listen = partial(self._hear, post)
        self._publish()

    def _link(self, post: Post) -> None:
        post.on_duty = True
        for roles in LINKS:
            for one, other in itertools.product(*map(self._of, roles)):
                if post in (one, other) and one.child and other.child and one.on_duty and other.on_duty:
                    left, right = socket_pair()
                    one.child.wire(other.name, left)
                    other.child.wire(one.name, right)

    def _mourn(self, crew: Crew, cause: str) -> float:
        """Decides what follows a death, and gives the seconds until the restart."""
        delay, first = crew.restarts.died(), crew.posts[0]
        covered = any(post.ready and post.crew.model == crew.model for post in self._of(first.name.role))
        if crew.model and crew.on_demand and not covered and (crew.fatal or crew.restarts.looping):
            log.error("model cannot be run", model=crew.model.name, cause=cause)
            self._stop_model(crew.model.name)
            for scheduler in self._of("scheduler"):
                scheduler.send(control.ModelFailed(model=crew.model.name, message=cause))
            return 0.0
        if first.essential and crew.fatal and not self.ready.is_set():
            raise crew.fatal
        if first.essential and crew.restarts.looping and not (covered and self.ready.is_set()):
            raise CrashLoopError(f"The {first.name} died {crew.restarts.fruitless} times in a row. Last cause: {cause}")
        log.warning("actor died", actor=str(first.name), cause=cause, restart_in=delay)
        self._publish()
        return delay

    def _hear(self, post: Post, message: FromChild) -> None:
        match message:
            case control.Heartbeat(worked=True):
                post.crew.restarts.worked()
            case control.Ready():
                self._became_ready(post)
            case control.StandingBy() if post.name == _SPARE:
                self._became_ready(post)
            case control.Fatal(message=text) if not post.crew.fatal:
                kind = TooEarlyError if message.temporary else StartupError
                post.crew.fatal = kind(f"On the worker {post.worker}: {text}" if post.worker else text)
            case control.StartModel(model=model):
                self._start_model(model, on_demand=True)
            case control.StopModel(model=name):
                self._stop_model(name)
            case control.ResetBackoff(runner=index) if blamed := self._posts.get(ActorName(role="runner", index=index)):
                blamed.crew.restarts.worked()

    def _became_ready(self, post: Post) -> None:
        post.ready_since, post.crew.was_ready = trio.current_time(), True
        self._publish()
        if all(each.ready for each in self._posts.values() if each.essential):
            self.ready.set()

    def _publish(self) -> None:
        own = ActorStatus(role="supervisor", pid=os.getpid(), restarts=0, ready=True)
        actors = (post.status() for post in self._posts.values() if not post.crew.closing)
        roster = control.ActorList(actors=(own, *actors))
        for front in self._of("front"):
            front.send(roster)


async def _first(events: Iterable[trio.Event]) -> None:
    """Waits until one of them is set, if there are any."""

    async def wait(event: trio.Event) -> None:
        await event.wait()
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for event in events:
            nursery.start_soon(wait, event)
