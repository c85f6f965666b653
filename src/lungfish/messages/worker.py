"""The connections between a server and a worker. Each is authenticated, then says what it is for."""

from typing import Annotated, Literal

from pydantic import Field

from lungfish.device import DeviceKind
from lungfish.message import Message
from lungfish.messages.control import Assign, FromChild, Heartbeat
from lungfish.messages.ends import ActorName
from lungfish.settings import ModelSpec, Settings

DEFAULT_PORT = 8687


class Device(Message):
    ceiling: int
    gpu: str | None = None  # For CUDA_VISIBLE_DEVICES, where a machine has several.


class Node(Message):
    """A machine that can hold runners."""

    kind: DeviceKind
    devices: tuple[Device, ...]
    rdma: tuple[str, ...] = ()  # Its RDMA device towards each node, the server's first.
    worker: str | None = None  # HOST:PORT as the server was given it. None for the server's own machine.
    address: str = "127.0.0.1"  # Where the other nodes reach it.

    @property
    def name(self) -> str:
        return self.worker or "this machine"


class Survey(Message):
    """Asks for the worker's `Node`."""

    kind: Literal["survey"] = "survey"


class Spawn(Message):
    """Asks for a spare, which lives as long as this connection. The answer is `Spawned` or `Declined`."""

    kind: Literal["spawn"] = "spawn"
    settings: Settings
    model: ModelSpec
    weights: str  # Fingerprints, which the worker's own copies must match.
    adapter: str | None
    drafter: str | None = None
    gpu: str | None


class Attach(Message):
    """Once the worker has answered with one byte, this connection is a link of a spawned process."""

    kind: Literal["attach"] = "attach"
    child_id: str
    peer: ActorName


Opening = Annotated[Survey | Spawn | Attach, Field(discriminator="kind")]


class Spawned(Message):
    child_id: str
    pid: int
    port: int  # Free on the worker, for `mx.distributed`.


class Declined(Message):
    message: str


class Died(Message):
    cause: str


ToWorker = Assign | Heartbeat
FromWorker = Node | Spawned | Declined | Died | FromChild
