"""Keeps a child in every slot, and a link between every two actors that talk."""

import itertools
import os
from collections.abc import Callable
from functools import partial
from typing import cast

import structlog
import trio

from lungfish.cache.files import cache_root, newest_setups
from lungfish.cluster.device_slots import DeviceSlot, shards_of, share_of
from lungfish.cluster.launch import LaunchPlan, drafter_fingerprint, plan_launch
from lungfish.cluster.nodes import free_port
from lungfish.messages import control
from lungfish.messages.control import ActorStatus, Assign, FromChild
from lungfish.messages.ends import ActorName, Role
from lungfish.messages.shard import Shard
from lungfish.messages.worker import Spawn
from lungfish.settings import ModelSpec, Settings
from lungfish.supervision.child import Child
from lungfish.supervision.group import RestartGroup, Slot
from lungfish.supervision.listener import Sockets
from lungfish.supervision.local import run_locally
from lungfish.supervision.remote import RemoteChild, run_on_worker

log = structlog.get_logger()

# Who talks to whom. Persistence is linked to a runner before the scheduler is, which may ask at once for a load.
PEERS: dict[Role, tuple[Role, ...]] = {
    "front": ("admission", "scheduler"),
    "admission": ("front",),
    "scheduler": ("front", "runner", "persistence"),
    "runner": ("persistence", "scheduler"),
    "persistence": ("runner", "scheduler"),
}
# A new spare waits this long after the runners are up, so that its imports do not slow the replies being resumed.
SPARE_DELAY = 3.0
FLUSH_SECONDS = 30.0
DISK_SECONDS = 5.0  # A disk that hangs must not keep a runner from starting.
GRACE_SECONDS = 2.0  # For the front to tell its clients, once the time to drain is up.

_SPARE = ActorName(role="spare")


class CrashLoopError(Exception):
    """An actor keeps dying before it does anything useful."""


class Supervisor:
    def __init__(
        self,
        settings: Settings,
        replicas: list[list[DeviceSlot]],
        sockets: Sockets,
        secret: bytes,
        nursery: trio.Nursery,
        on_spawn: Callable[[bool], None],
    ) -> None:
        """`on_spawn` hears of each child that follows the start, and whether a death called for it."""
        self.ready = trio.Event()
        self._settings = settings
        self._replicas = replicas
        self._sockets = sockets
        self._secret = secret
        self._nursery = nursery
        self._on_spawn = on_spawn
        self._holding = False  # Requests wait unread until all actors are ready.
        self._handing_over = False
        self._slots: dict[ActorName, Slot] = {}
        self._runner_names = (ActorName(role="runner", index=index) for index in itertools.count())
        self._given_back: dict[str, control.Notice] = {}  # By model, until it starts again.
        self._shard_groups = itertools.count()

    def start(self, restarting: bool) -> None:
        self._holding = restarting
        self._start_model(self._settings.model, on_demand=False)
        for role in ("admission", "scheduler", "front", "persistence"):
            if role != "persistence" or self._settings.disk_cache:
                self._add(RestartGroup({ActorName(role=role): None}))
        # A process is tied to one GPU as it starts, so a machine with several keeps no spare.
        if self._replicas[0][0].device.gpu is None:
            self._nursery.start_soon(self._keep_spare)

    async def drain(self) -> None:
        """Lets the front finish its replies, then the scheduler flush the cache. Others are restarted meanwhile."""
        for slot in self._slots_of("front"):
            await slot.group.drain(self._settings.drain_timeout + GRACE_SECONDS)
        await self._flush()

    async def hand_over(self) -> None:
        """Like `drain`, but no reply is cut short, and the clients' connections stay open among the sockets."""
        self._handing_over = True
        for slot in self._slots_of("front"):
            slot.send(control.HandOver())
            await slot.group.closed.wait()
        await self._flush()

    async def _flush(self) -> None:
        for slot in self._slots_of("scheduler"):
            await slot.group.drain(FLUSH_SECONDS)

    def _slots_of(self, *roles: Role) -> list[Slot]:
        return [slot for role in roles for slot in self._slots.values() if slot.name.role == role]

    def _running(self) -> dict[str, ModelSpec]:
        groups = (slot.group for slot in self._slots.values())
        return {group.model.name: group.model for group in groups if group.model and not group.closing}

    def _start_model(self, model: ModelSpec, on_demand: bool, granted: int | None = None) -> None:
        if model.name not in self._running():
            self._given_back.pop(model.name, None)
            for devices in self._replicas:
                runners: dict[ActorName, DeviceSlot | None] = {next(self._runner_names): device for device in devices}
                self._add(RestartGroup(runners, model, on_demand, granted))

    def _stop_model(self, name: str) -> None:
        for slot in self._slots.values():
            if slot.group.model and slot.group.model.name == name:
                slot.group.close()

    def _give_back(self, notice: control.ModelFailed | control.ModelResized) -> None:
        """Stops a model, and leaves its next start to the scheduler."""
        self._stop_model(notice.model)
        self._given_back[notice.model] = notice
        for scheduler in self._slots_of("scheduler"):
            scheduler.send(notice)

    def _add(self, group: RestartGroup) -> None:
        self._slots |= {slot.name: slot for slot in group.slots}
        self._nursery.start_soon(self._run, group)

    async def _run(self, group: RestartGroup) -> None:
        plan: LaunchPlan | None = None

        async def launch() -> None:
            nonlocal plan
            if not group.model:
                await self._launch_actor(group.slots[0])
                return
            last, plan = plan, await plan_launch(group.model, self._settings, plan)
            if last and last.size != plan.size and self.ready.is_set():
                self._give_back(control.ModelResized(model=group.model.name))
            else:
                await self._launch_runners(group, group.model, plan)

        await group.run(launch, partial(self._on_death, group))
        for slot in group.slots:
            del self._slots[slot.name]
        self._publish()

    async def _launch_actor(self, slot: Slot) -> None:
        self._fill(slot, await self._spawn(slot.name.role))
        if slot.name.role == "scheduler":
            slot.send(control.Running(models=tuple(self._running().values()), restarted=self.ready.is_set()))
            if notice := self._given_back.get(self._settings.model.name):  # Its health depends on that.
                slot.send(notice)
        if slot.name.role == "front" and self._handing_over:
            slot.group.close()  # The connections died with the last one.
        elif slot.name.role == "front" and not self._holding:
            slot.send(control.Accept(restarted=False))
        slot.link_to(self._slots_of(*PEERS[slot.name.role]))

    async def _launch_runners(self, group: RestartGroup, model: ModelSpec, plan: LaunchPlan) -> None:
        setups = await self._cached_setups()
        # Those on workers first, so that no local process is tied up while a worker is out of reach.
        for slot in sorted(group.slots, key=lambda slot: not slot.worker):
            self._fill(slot, await self._spawn_runner(slot, plan))
        shards: list[Shard] | list[None] = [None]
        if plan.split:
            # Ranks wait for each other inside MLX, where they send no heartbeats, so all must start together.
            await group.wait_for_imports()
            devices = [slot.device for slot in group.slots if slot.device]
            ports = [child.port if isinstance(child, RemoteChild) else free_port() for child in group.children]
            shards = shards_of(devices, ports, plan.split, next(self._shard_groups))
        for slot, shard in zip(group.slots, shards, strict=True):
            node, restarted = f"{slot.worker}/" if slot.worker else "", group.was_ready
            share = share_of(slot.device, self._replicas, group.granted) if slot.device else None
            slot.send(
                Assign(
                    name=slot.name, model=model, node=node, shard=shard, restarted=restarted, setups=setups, share=share
                )
            )
            slot.link_to(self._slots_of(*PEERS["runner"]))

    async def _cached_setups(self) -> tuple[str, ...]:
        with trio.move_on_after(DISK_SECONDS):
            root = cache_root(self._settings.home)
            return await trio.to_thread.run_sync(newest_setups, root, abandon_on_cancel=True)
        return ()

    async def _spawn(self, role: Role, gpu: str | None = None) -> Child:
        if self.ready.is_set():
            self._on_spawn(False)
        sockets = self._sockets if role == "front" else None
        return cast(Child, await self._nursery.start(run_locally, role, self._settings, sockets, gpu))

    async def _spawn_runner(self, slot: Slot, plan: LaunchPlan) -> Child:
        # The new runner may need the memory of those that are being stopped.
        for stopping in [other.group for other in self._slots_of("runner") if other.group.closing]:
            await stopping.closed.wait()
        if slot.worker:
            settings = self._settings.model_copy(update={"api_key": None})
            drafter = await trio.to_thread.run_sync(drafter_fingerprint, plan.model, abandon_on_cancel=True)
            spawn = Spawn(
                settings=settings,
                model=plan.model,
                weights=plan.weights,
                adapter=plan.adapter,
                drafter=drafter,
                gpu=slot.gpu,
            )
            return cast(Child, await self._nursery.start(run_on_worker, slot.worker, self._secret, spawn))
        if (spare := self._slots.pop(_SPARE, None)) and spare.child and not spare.child.gone.is_set():
            return spare.child
        return await self._spawn("spare", slot.gpu)

    async def _keep_spare(self) -> None:
        """Keeps one process with its imports done, ready to become a runner."""
        while True:
            await trio.sleep(SPARE_DELAY / 3)
            local_runners = [slot for slot in self._slots_of("runner") if not slot.worker]
            if (spare := self._slots.get(_SPARE)) and spare.child and spare.child.gone.is_set():
                del self._slots[_SPARE]
                self._publish()
                await trio.sleep(SPARE_DELAY)
            elif not spare and all(slot.ready_for >= SPARE_DELAY for slot in local_runners):
                child = await self._spawn("spare")
                self._slots[_SPARE] = RestartGroup({_SPARE: None}).slots[0]
                self._fill(self._slots[_SPARE], child)

    def _fill(self, slot: Slot, child: Child) -> None:
        slot.fill(child)
        child.forward_to(partial(self._on_message, slot))
        self._publish()

    def _on_death(self, group: RestartGroup, cause: str) -> float:
        """Gives the seconds until the restart, or raises if the server cannot go on."""
        if self.ready.is_set():
            self._on_spawn(True)
        delay, first = group.restarts.died(), group.slots[0]
        has_twin = any(slot.ready and slot.group.model == group.model for slot in self._slots_of(first.name.role))
        gives_up = group.on_demand and not has_twin and (group.fatal or group.restarts.looping)
        if group.model and (gives_up or self._cannot_load(group.model)):
            log.error("model cannot be run", model=group.model.name, cause=cause)
            self._give_back(control.ModelFailed(model=group.model.name, message=cause))
            return 0.0
        if first.essential and group.fatal and not self.ready.is_set():
            raise group.fatal
        if first.essential and group.restarts.looping and not (has_twin and self.ready.is_set()):
            raise CrashLoopError(f"The {first.name} died {group.restarts.in_a_row} times in a row. Last cause: {cause}")
        log.warning("actor died", actor=str(first.name), cause=cause, restart_in=delay)
        self._publish()
        return delay

    def _cannot_load(self, model: ModelSpec) -> bool:
        """Whether no restart would help any of its replicas. At the server's start, that ends the server instead."""
        groups = (slot.group for slot in self._slots.values() if slot.group.model == model and not slot.group.closing)
        return self.ready.is_set() and all(group.failure for group in groups)

    def _on_message(self, slot: Slot, message: FromChild) -> None:
        match message:
            case control.Heartbeat(worked=True):
                slot.group.restarts.worked()
            case control.Ready():
                self._on_ready(slot)
            case control.StandingBy() if slot.name == _SPARE:
                self._on_ready(slot)
            case control.HandedOver():
                slot.group.close()
            case control.Fatal():
                slot.on_fatal(message)
            case control.StartModel(model=model, share=granted):
                self._start_model(model, on_demand=True, granted=granted)
            case control.StopModel(model=name):
                self._stop_model(name)
            case control.ResetBackoff(runner=index) if runner := self._slots.get(ActorName(role="runner", index=index)):
                runner.group.restarts.worked()

    def _on_ready(self, slot: Slot) -> None:
        slot.on_ready()
        self._publish()
        if all(each.ready for each in self._slots.values() if each.essential):
            self.ready.set()
            if self._holding:
                self._holding = False
                self._sockets.release()
                for front in self._slots_of("front"):
                    front.send(control.Accept(restarted=True))

    def _publish(self) -> None:
        own = ActorStatus(role="supervisor", pid=os.getpid(), restarts=0, ready=True)
        others = [slot.status() for slot in self._slots.values() if not slot.group.closing]
        for front in self._slots_of("front"):
            front.send(control.ActorList(actors=(own, *others)))
