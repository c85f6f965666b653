"""Starts children, on this machine or on a worker. Each is watched by a task that lasts as long as it does."""

import socket
from dataclasses import dataclass, field
from typing import cast

import trio

from lungfish.cluster.launch import LaunchPlan
from lungfish.messages.ends import Role
from lungfish.messages.worker import Spawn
from lungfish.settings import Settings
from lungfish.supervision.child import Child
from lungfish.supervision.local import run_locally
from lungfish.supervision.remote import run_on_worker


@dataclass(frozen=True)
class Spawner:
    settings: Settings
    listener: socket.socket
    secret: bytes = field(repr=False)
    nursery: trio.Nursery

    async def local(self, role: Role, gpu: str | None = None) -> Child:
        listener = self.listener if role == "front" else None
        return cast(Child, await self.nursery.start(run_locally, role, self.settings, listener, gpu))

    async def remote(self, worker: str, plan: LaunchPlan, gpu: str | None) -> Child:
        settings = self.settings.model_copy(update={"api_key": None})
        request = Spawn(settings=settings, model=plan.model, weights=plan.weights, adapter=plan.adapter, gpu=gpu)
        return cast(Child, await self.nursery.start(run_on_worker, worker, self.secret, request))
