"""What is settled, and may be refused, before any runner starts."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import structlog
import trio

from lungfish.cluster.device_slots import DeviceSlot, arrange, runners_on, sharding_problem, transport_of
from lungfish.cluster.nodes import survey, this_node
from lungfish.cluster.placement import context_on
from lungfish.cluster.secret import secret_for
from lungfish.cluster.split_choice import probe_splits, require_split
from lungfish.errors import StartupError, unreadable
from lungfish.messages.shard import Split
from lungfish.model_files import fingerprint, last_writes, stamp, weights_size
from lungfish.models.drafts import required_drafter, required_size
from lungfish.models.weights import read_metadata
from lungfish.settings import ModelSpec, Settings
from lungfish.sizes import format_size

log = structlog.get_logger()

_SUGGESTED_SHARDS = range(2, 9)


@dataclass(frozen=True)
class LaunchPlan:
    """What must be known of a model before its runners are spawned."""

    model: ModelSpec
    files: dict[Path, tuple[int, int]]
    split: Split | None = None
    weights: str = ""  # Fingerprints, for workers to check their copies against.
    adapter: str | None = None

    @property
    def size(self) -> int:
        return sum(size for size, _ in self.files.values())


async def place_replicas(settings: Settings, secret: bytes) -> list[list[DeviceSlot]]:
    nodes = await survey(this_node(settings.memory_budget, settings.rdma, settings.home), settings.workers, secret)
    replicas = arrange(nodes, settings.replicas, settings.shards)
    if problem := sharding_problem(replicas):
        raise StartupError(f"--shards {settings.shards} cannot be used: {problem}. --replicas would work.")
    _require_room(settings, replicas)
    for idle in set(nodes[1:]) - {slot.node for ranks in replicas for slot in ranks}:
        log.warning("a worker is given nothing to run; raise --shards or --replicas", worker=idle.worker)
    if settings.shards > 1 and any(node.rdma for node in nodes) and "ring" in map(transport_of, replicas):
        log.warning("using the ring and not RDMA, which needs --rdma on each Mac to name a device towards every other")
    return replicas


def _require_room(settings: Settings, replicas: list[list[DeviceSlot]]) -> None:
    """By the estimate of `lungfish placement`. Where that is too hopeful, each runner still keeps within its share."""
    model, shards = settings.model, settings.shards
    for slot, runners in runners_on(replicas).items():
        if runners <= shards:
            continue
        metadata, size = read_metadata(model.path), weights_size(model.path, model.adapter) // shards
        if context_on(slot, runners, shards, metadata, size, model.kv_bits, 1 / shards, required_drafter(model)) == 0:
            each = required_size(model) // shards
            raise StartupError(
                f"--replicas {settings.replicas} puts {runners} runners of {model.name} on {slot.name}, which allows "
                f"{format_size(slot.device.ceiling)}. With {format_size(each)} of weights each, they would leave no "
                "room for a request. Lower --replicas, raise --memory-budget, or choose a smaller --model."
            )


async def plan_launch(model: ModelSpec, settings: Settings, last: LaunchPlan | None = None) -> LaunchPlan:
    """The `last` plan stands while the model's files do."""
    files = await trio.to_thread.run_sync(last_writes, model, abandon_on_cancel=True)
    if last and last.files == files:
        return last
    split = None
    if settings.shards > 1:
        if model.task != "chat":
            raise StartupError(
                f"{model.name} is for {model.task}, and only a chat model can be split by --shards. "
                "Serve it from a second server, on another --port."
            )
        counts = [settings.shards, *_SUGGESTED_SHARDS]
        verdicts = await probe_splits(read_metadata(model.path).config, counts, adapted=bool(model.adapter))
        split = require_split(model.name, verdicts, settings.shards, settings.split)
    plan = LaunchPlan(model, files, split)
    return await trio.to_thread.run_sync(_for_workers, plan) if settings.workers else plan


def _for_workers(plan: LaunchPlan) -> LaunchPlan:
    model = plan.model
    try:
        return replace(
            plan,
            model=model.model_copy(update={"stamp": stamp(model)}),
            weights=fingerprint(model.path),
            adapter=fingerprint(model.adapter) if model.adapter else None,
        )
    except OSError as error:
        raise unreadable(error.filename, error) from None


def drafter_fingerprint(model: ModelSpec) -> str | None:
    """Taken for each runner on a worker, since a drafter may change, or arrive, while the model's plan stands."""
    with suppress(OSError):
        return fingerprint(model.draft.path) if model.draft else None
    return None


async def check_launch(settings: Settings) -> None:
    """Raises what a start would raise about workers, replicas and shards, without spawning a runner."""
    await place_replicas(settings, secret_for(settings.workers, settings.secret_file, settings.home))
    await plan_launch(settings.model, settings)
