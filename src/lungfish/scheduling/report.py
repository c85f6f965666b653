"""The scheduler's state as `/status` shows it."""

from math import inf

from lungfish.memory.capacity import STANDARD_RUNNING
from lungfish.memory.ledger import Usage
from lungfish.messages.persistence import DiskUsage
from lungfish.messages.status import (
    CacheStatus,
    Counters,
    MemoryStatus,
    ModelStatus,
    RequestStatus,
    Status,
    TierStatus,
)
from lungfish.scheduling.disk import DiskTier
from lungfish.scheduling.models import Model, Models
from lungfish.scheduling.replica import Replica
from lungfish.scheduling.requests import Request, Requests
from lungfish.scheduling.sequence import Sequence
from lungfish.settings import Settings
from lungfish.sizes import format_size


def report(settings: Settings, models: Models, requests: Requests, disks: list[DiskTier], disk: DiskUsage) -> Status:
    replicas = models.replicas
    running = [_running(replica, sequence) for replica in replicas for sequence in replica.sequences.values()]
    memory = _memory(models)
    default = models[settings.model.name]
    shortage = _shortage(default)
    running_well = bool(default.replicas and default.capacity and not shortage)
    totals = requests.totals

    def tier(size: int, limit: int, entries: int, hits: int) -> TierStatus:
        rate = hits / max(1, totals["looked_up_tokens"])
        return TierStatus(bytes=size, limit=limit, entries=entries, hit_tokens=hits, hit_rate=rate)

    ram_limit = sum(ledger.cache_limit for ledger in models.ledgers.values())
    return Status(
        serving=running_well if default.started else not default.failure,  # An idle one comes back on demand.
        shortage=shortage,
        running=len(running),
        queued=len(requests.queue),
        models=tuple(_model(settings, model, requests, models.idle_left(model)) for model in models.values()),
        requests=(*running, *map(_queued, requests.queue)),
        memory=memory,
        cache=CacheStatus(
            ram=tier(
                memory.cache, ram_limit, sum(len(replica.cache.entries) for replica in replicas), totals["ram_tokens"]
            ),
            disk=tier(disk.bytes, settings.disk_cache, sum(len(each.tier) for each in disks), totals["disk_tokens"]),
            unsaved=sum(replica.cache.unsaved for replica in replicas),
            written_bytes=disk.written,
        ),
        counters=Counters(**{name: totals[name] for name in Counters.model_fields}),
    )


def _shortage(model: Model) -> str | None:
    if not (refusal := model.over_budget(1)):
        return None
    cause = "Its runner has grown, and is about to be replaced" if model.grown else "Other programs hold the rest"
    return (
        f"The shortest request to {model.name} needs {format_size(refusal.estimated)} of memory, and "
        f"{format_size(refusal.available)} is left. {cause}."
    )


def _memory(models: Models) -> MemoryStatus:
    ledgers = models.ledgers.values()
    usage = sum((ledger.usage() for ledger in ledgers), Usage())
    ceiling = sum(ledger.limit for ledger in ledgers)
    # Entries past the RAM tier's limit are there only on their way to or from the disk.
    in_transit = sum(max(0, ledger.usage().cache - ledger.cache_limit) for ledger in ledgers)
    return MemoryStatus(
        ceiling=ceiling,
        weights=usage.weights,
        live=usage.live,
        cache=usage.cache - in_transit,
        transient=usage.transient + in_transit,
        free=max(0, ceiling - usage.total),
    )


def _model(settings: Settings, model: Model, requests: Requests, idle_left: float) -> ModelStatus:
    hello, capacity = model.hello, model.capacity
    slots = capacity.max_running * settings.replicas if capacity else None
    drafted, accepted = requests.drafted[model.name], requests.accepted[model.name]
    return ModelStatus(
        name=model.name,
        task=model.spec.task,
        state="stopped" if not model.started else "ready" if model.replicas else "loading",
        failure=model.failure,
        device=hello.device if hello else None,
        compute_path=hello.compute_path if hello else None,
        steps=hello.steps if hello else None,
        context=capacity.context if capacity else None,
        max_running_requests=slots and min(slots, settings.max_running_requests or STANDARD_RUNNING),
        unloads_in=round(idle_left, 1) if model.replicas and idle_left < inf else None,
        drafter=hello.drafter if hello else None,
        drafted_tokens=drafted,
        accepted_tokens=accepted,
        acceptance=accepted / drafted if drafted else None,
    )


def _queued(request: Request) -> RequestStatus:
    return RequestStatus(
        id=request.job.id,
        model=request.job.model,
        state="queued",
        runner=None,
        prompt_tokens=request.prompt_length,
        cached_tokens=0,
        computed_tokens=0,
        reply_tokens=request.known - request.prompt_length,
    )


def _running(replica: Replica, sequence: Sequence) -> RequestStatus:
    return _queued(sequence.request).model_copy(
        update={
            "state": "prefill" if sequence.prefilling else "decode",
            "runner": replica.index,
            "cached_tokens": sequence.request.cached,
            "computed_tokens": sequence.computed,
        }
    )
