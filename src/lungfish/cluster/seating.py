"""Which device each runner gets, and how the ranks of one copy reach each other. Pure."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from lungfish.messages.shard import Shard, Split, Transport
from lungfish.messages.worker import Device, Node


@dataclass(frozen=True)
class Seat:
    node: Node
    device: Device
    node_number: int  # The server's machine is 0, and its workers follow in order.

    @property
    def name(self) -> str:
        return self.node.name + (f" GPU {self.device.gpu}" if self.device.gpu else "")


def seats_of(nodes: Sequence[Node]) -> list[Seat]:
    return [Seat(node, device, number) for number, node in enumerate(nodes) for device in node.devices]


def arrange(nodes: Sequence[Node], replicas: int, shards: int) -> list[list[Seat]]:
    """For each replica, its ranks' seats: one a device as far as they go.

    Two replicas share all their devices or none, so that one ledger can stand for a group of devices.
    """
    seats = seats_of(nodes)
    groups = max(1, len(seats) // shards)
    return [
        [seats[((replica % groups) * shards + rank) % len(seats)] for rank in range(shards)]
        for replica in range(replicas)
    ]


def mismatch(seats: Sequence[Seat]) -> str | None:
    """Why these cannot be the ranks of one copy, if so."""
    if len(seats) > 1 and any(":" in seat.node.address for seat in seats):
        return "MLX joins ranks over IPv4 alone, so --workers must give IPv4 addresses"
    if len({seat.node.kind for seat in seats}) == 1:
        return None
    return "ranks need one kind of device, and " + ", ".join(
        dict.fromkeys(f"{each.node.name} has {each.node.kind}" for each in seats)
    )


def transport_of(seats: Sequence[Seat]) -> Transport:
    """NCCL and JACCL allow one rank a device. The ring works anywhere."""
    if len({seat.name for seat in seats}) < len(seats):
        return "ring"
    if all(seat.node.kind == "cuda" for seat in seats):
        return "nccl"
    cabled = all(_rdma(one, other) for one in seats for other in seats if one is not other)
    return "jaccl" if cabled and all(seat.node.kind == "metal" for seat in seats) else "ring"


def _rdma(one: Seat, other: Seat) -> str | None:
    device = one.node.rdma[other.node_number] if other.node_number < len(one.node.rdma) else "-"
    return None if device == "-" or one is other else device


def shards_of(seats: Sequence[Seat], ports: Sequence[int], split: Split, group: int) -> list[Shard]:
    """The variables are those that MLX's own launcher sets."""
    transport = transport_of(seats)
    addresses = [f"{seat.node.address}:{port}" for seat, port in zip(seats, ports, strict=True)]
    variables: dict[str, str] = {}
    files: dict[str, str] = {}
    match transport:
        case "ring":
            files = {"MLX_HOSTFILE": json.dumps([[address] for address in addresses])}
        case "jaccl":
            variables = {"MLX_JACCL_COORDINATOR": addresses[0]}
            files = {"MLX_IBV_DEVICES": json.dumps([[_rdma(one, other) for other in seats] for one in seats])}
        case "nccl":
            host = seats[0].node.address
            variables = {"NCCL_HOST_IP": host, "NCCL_PORT": str(ports[0]), "MLX_WORLD_SIZE": str(len(seats))}
    return [
        Shard(
            group=group,
            rank=rank,
            ranks=len(seats),
            split=split,
            transport=transport,
            variables=variables | {"MLX_RANK": str(rank)},
            files=files,
        )
        for rank in range(len(seats))
    ]
