"""Which device each runner gets, and how the ranks of one replica reach each other. Pure."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from lungfish.messages.control import Share
from lungfish.messages.shard import Shard, Split, Transport
from lungfish.messages.worker import Device, Node


@dataclass(frozen=True)
class DeviceSlot:
    node: Node
    device: Device
    node_number: int  # The server's machine is 0, and its workers follow in order.

    @property
    def name(self) -> str:
        return self.node.name + (f" GPU {self.device.gpu}" if self.device.gpu else "")


def device_slots(nodes: Sequence[Node]) -> list[DeviceSlot]:
    return [DeviceSlot(node, device, number) for number, node in enumerate(nodes) for device in node.devices]


def arrange(nodes: Sequence[Node], replicas: int, shards: int) -> list[list[DeviceSlot]]:
    """For each replica, its ranks' slots. A device is shared only when there are too few.

    Two replicas share all their devices or none, so that one ledger can stand for a group of devices.
    """
    slots = device_slots(nodes)
    groups = max(1, len(slots) // shards)
    starts = [replica % groups * shards for replica in range(replicas)]
    return [[slots[(start + rank) % len(slots)] for rank in range(shards)] for start in starts]


def runners_on(replicas: Sequence[Sequence[DeviceSlot]]) -> Counter[DeviceSlot]:
    return Counter(slot for ranks in replicas for slot in ranks)


def share_of(slot: DeviceSlot, replicas: Sequence[Sequence[DeviceSlot]], granted: int | None) -> Share | None:
    """What a runner may take while it starts: what the ledger has `granted` it, or an even part."""
    if granted:
        return Share(size=granted)
    if (runners := runners_on(replicas)[slot]) == 1:
        return None
    shared = sum(slot in ranks for ranks in replicas) > 1
    return Share(size=slot.device.ceiling // runners, flag="--replicas" if shared else "--shards")


def sharding_problem(replicas: Sequence[Sequence[DeviceSlot]]) -> str | None:
    """Why the ranks of some replica cannot work together, if so."""
    for slots in replicas:
        if len(slots) > 1 and any(":" in slot.node.address for slot in slots):
            return "MLX joins ranks over IPv4 alone, so --workers must give IPv4 addresses"
        if len({slot.node.kind for slot in slots}) > 1:
            kinds = dict.fromkeys(f"{slot.node.name} has {slot.node.kind}" for slot in slots)
            return f"ranks need one kind of device, and {', '.join(kinds)}"
    return None


def transport_of(slots: Sequence[DeviceSlot]) -> Transport:
    """NCCL and JACCL allow one rank on each device. The ring works anywhere."""
    if len({slot.name for slot in slots}) < len(slots):
        return "ring"
    if all(slot.node.kind == "cuda" for slot in slots):
        return "nccl"
    cabled = all(_rdma(one, other) for one in slots for other in slots if one is not other)
    return "jaccl" if cabled and all(slot.node.kind == "metal" for slot in slots) else "ring"


def _rdma(one: DeviceSlot, other: DeviceSlot) -> str | None:
    device = one.node.rdma[other.node_number] if other.node_number < len(one.node.rdma) else "-"
    return None if device == "-" or one is other else device


def shards_of(slots: Sequence[DeviceSlot], ports: Sequence[int], split: Split, group: int) -> list[Shard]:
    """The variables are those that MLX's own launcher sets."""
    transport = transport_of(slots)
    addresses = [f"{slot.node.address}:{port}" for slot, port in zip(slots, ports, strict=True)]
    variables: dict[str, str] = {}
    files: dict[str, str] = {}
    match transport:
        case "ring":
            files = {"MLX_HOSTFILE": json.dumps([[address] for address in addresses])}
        case "jaccl":
            variables = {"MLX_JACCL_COORDINATOR": addresses[0]}
            files = {"MLX_IBV_DEVICES": json.dumps([[_rdma(one, other) for other in slots] for one in slots])}
        case "nccl":
            host = slots[0].node.address
            variables = {"NCCL_HOST_IP": host, "NCCL_PORT": str(ports[0]), "MLX_WORLD_SIZE": str(len(slots))}
    return [
        Shard(
            group=group,
            rank=rank,
            ranks=len(slots),
            split=split,
            transport=transport,
            variables=variables | {"MLX_RANK": str(rank)},
            files=files,
        )
        for rank in range(len(slots))
    ]
