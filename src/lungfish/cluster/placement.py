"""Every way to put a model on some machines, judged from its metadata. Pure."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import ceil

from lungfish.cluster.device_slots import DeviceSlot, arrange, device_slots, runners_on, sharding_problem, transport_of
from lungfish.cluster.split_choice import best_split
from lungfish.memory.geometry import UnknownGeometryError, context_within, rough_footprint, with_drafter
from lungfish.messages.shard import Split, Transport, Unworkable, Verdict
from lungfish.messages.worker import Node
from lungfish.models.config import ModelTable
from lungfish.models.weights import Metadata
from lungfish.sizes import format_size


@dataclass(frozen=True)
class Candidate:
    """The weights that `serve` would take for some number of replicas and shards."""

    name: str
    metadata: Metadata
    verdicts: Sequence[Verdict]
    drafter: Metadata | None = None  # What is loaded of one that the user named.


@dataclass(frozen=True)
class Configured:
    """What `serve` does when no flag is given, by its variables and `models.toml`."""

    replicas: int = 1
    shards: int = 1
    split: Split | None = None


@dataclass(frozen=True)
class DeviceLoad:
    """What a placement asks of one device."""

    device: str
    weights: int
    ceiling: int


@dataclass(frozen=True)
class Placement:
    """The fields of `lungfish placement --json`."""

    flags: str
    weights: str
    replicas: int
    shards: int
    split: Split | None = None
    transport: Transport | None = None
    loads: tuple[DeviceLoad, ...] = ()
    context: int | None = None  # None also where only loading the model would tell.
    problem: str | None = None


def runner_counts(nodes: Sequence[Node]) -> range:
    """Up to one runner for each device, but at least two."""
    return range(1, max(2, len(device_slots(nodes))) + 1)


def placements(
    nodes: Sequence[Node], candidate_for: Callable[[int, int], Candidate], table: ModelTable, configured: Configured
) -> Iterator[Placement]:
    counts = runner_counts(nodes)
    for shards, replicas in product(counts, counts):
        if shards * replicas not in counts:
            continue
        groups, model = arrange(nodes, replicas, shards), candidate_for(replicas, shards)
        flags = [f"--replicas {replicas}"] if replicas != configured.replicas else []
        flags += [f"--shards {shards}"] if shards != configured.shards else []
        whole = Placement(" ".join(flags), model.name, replicas, shards)
        if shards == 1:
            yield _sized(whole, groups, model, table, weights=1.0, state=1.0)
            continue
        chosen = best_split(model.verdicts, shards, configured.split)
        for verdict in (each for each in model.verdicts if each.ranks == shards):
            named = [] if verdict == chosen else [f"--split {verdict.split}"]
            placement = replace(whole, flags=" ".join(flags + named), split=verdict.split)
            if isinstance(verdict, Unworkable):
                yield replace(placement, problem=verdict.reason)
            elif problem := sharding_problem(groups):
                yield replace(placement, problem=problem)
            else:
                placement = replace(placement, transport=transport_of(groups[0]))
                yield _sized(placement, groups, model, table, verdict.weights, verdict.state)


def _sized(
    placement: Placement,
    groups: list[list[DeviceSlot]],
    model: Candidate,
    table: ModelTable,
    weights: float,
    state: float,
) -> Placement:
    size = ceil(model.metadata.size * weights)
    each = size + (model.drafter.size if model.drafter else 0)
    runners = runners_on(groups)
    loads = tuple(DeviceLoad(slot.name, each * count, slot.device.ceiling) for slot, count in runners.items())
    contexts = [
        context_on(slot, count, placement.shards, model.metadata, size, table.kv_bits, state, model.drafter)
        for slot, count in runners.items()
    ]
    for load, context in zip(loads, contexts, strict=True):
        if context == 0:
            allowed, held = format_size(load.ceiling), format_size(load.weights)
            problem = f"{load.device} allows {allowed}, and {held} of weights leave no room for a request"
            return replace(placement, loads=loads, problem=problem)
    return replace(placement, loads=loads, context=table.context or min(filter(None, contexts), default=None))


def context_on(
    slot: DeviceSlot,
    runners: int,
    shards: int,
    model: Metadata,
    size: int,
    kv_bits: int,
    state: float,
    drafter: Metadata | None,
) -> int | None:
    """What a device leaves a request when each runner has `size` of weights. 0: nothing. None: it cannot be told."""
    kind, ceiling = slot.node.kind, slot.device.ceiling
    try:
        whole = rough_footprint(model.config, size, kv_bits, kind)
    except UnknownGeometryError:
        return None if (size + (drafter.size if drafter else 0)) * runners < ceiling else 0
    if drafter:
        whole = with_drafter(whole, drafter.config, drafter.size, kind)
    share = whole.model_copy(
        update={"kv_per_token": ceil(whole.kv_per_token * state), "snapshot": ceil(whole.snapshot * state)}
    )
    # The ranks of one replica each need their part of a request. Other replicas need only stand idle.
    together = min(runners, shards)
    budget = (ceiling - (runners - together) * share.weights) // together
    return context_within(model.config, share, budget, kind)
