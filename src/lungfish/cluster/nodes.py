"""Finds out what this machine and each worker can offer."""

import os
import socket
from pathlib import Path

import trio

from lungfish.cluster.handshake import TIMEOUT_SECONDS, detach, dial, split_address
from lungfish.device import device_kind, visible_gpus
from lungfish.errors import TooEarlyError, first_error
from lungfish.link import open_link
from lungfish.memory.ceiling import machine_ceiling
from lungfish.messages.ends import ActorName, End
from lungfish.messages.worker import Device, FromWorker, Node, Survey, ToWorker

TO_WORKER = End[ToWorker, FromWorker](peer="spare", receives=FromWorker)


def this_node(budget: int | None, rdma: tuple[str, ...], home: Path) -> Node:
    """Several GPUs in one machine are taken to be alike. Each runner measures its own."""
    ceiling, gpus = machine_ceiling(budget, home).limit, visible_gpus()
    devices = [Device(ceiling=ceiling, gpu=gpu) for gpu in gpus] if len(gpus) > 1 else [Device(ceiling=ceiling)]
    return Node(kind=device_kind(), devices=tuple(devices), rdma=rdma)


async def survey(own: Node, workers: tuple[str, ...], secret: bytes) -> list[Node]:
    """This machine, then each worker, once however often it is named."""
    others = []
    for worker in {split_address(worker): worker for worker in workers}.values():
        try:
            node, own_address = await _ask(worker, secret)
        except OSError as error:
            raise TooEarlyError(
                f"Cannot reach the worker {worker}: {reason(error)}. "
                "Start `lungfish worker` there with a --host that this machine can reach, or drop it from --workers."
            ) from None
        others.append(node)
        own = own.model_copy(update={"address": own_address})
    return [own, *others]


async def _ask(worker: str, secret: bytes) -> tuple[Node, str]:
    stream = await dial(worker, secret, Survey())
    near, far = stream.socket.getsockname()[0], stream.socket.getpeername()[0]
    async with open_link(detach(stream), ActorName(role="spare"), TO_WORKER) as link:
        with trio.move_on_after(TIMEOUT_SECONDS):
            if isinstance(node := await anext(link, None), Node):
                return node.model_copy(update={"worker": worker, "address": far}), near
    raise ConnectionError("it did not say what it offers")


def reason(error: OSError) -> str:
    """The system's words for a failed connection. trio wraps one error for each address that it tried."""
    cause = first_error(error.__cause__ or error)
    return os.strerror(cause.errno) if isinstance(cause, OSError) and cause.errno and cause.errno > 0 else str(cause)


def free_port() -> int:
    """On every address, since a rank listens on the one where the others reach it."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        port: int = probe.getsockname()[1]
        return port
