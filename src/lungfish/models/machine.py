"""How weights would fit on this machine, judged without MLX, and which of them to take."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from math import ceil
from pathlib import Path
from typing import Any

from lungfish.device import DeviceKind, device_kind, visible_gpus
from lungfish.memory.ceiling import Ceiling, machine_ceiling
from lungfish.models.config import ModelTable
from lungfish.models.heads import HEAD_TYPE
from lungfish.models.weights import Metadata, Weights


@dataclass(frozen=True)
class Fit:
    weights: Weights
    size: int
    context: int | None  # What memory and the model allow. 0: they do not fit. None: only loading them would tell.
    wanted: int  # The configured `context`, or else `min_context`, up to the model's limit.
    drafter: int = 0  # The size of the weights that the user's drafter adds.
    config: dict[str, Any] = field(default_factory=dict)

    @property
    def sufficient(self) -> bool:
        return self.context is None or self.context >= self.wanted


def choose(fits: Iterable[Fit]) -> Fit:
    """The first that is sufficient, else the one with the most context, else the smallest. `fits` is read lazily."""
    short = []
    for fit in fits:
        if fit.sufficient:
            return fit
        short.append(fit)
    best = max(short, key=lambda fit: fit.context or 0)
    return best if best.context else min(short, key=lambda fit: fit.size)


@dataclass
class Machine:
    budget: int | None
    shards: int = 1
    workers: int = 0  # Each is taken to be like this machine.
    replicas: int = 1
    home: Path | None = None  # Where what is slow to find out is kept.
    speculation: bool = True

    @cached_property
    def device(self) -> DeviceKind:
        return device_kind()

    @cached_property
    def ceiling(self) -> Ceiling:
        return machine_ceiling(self.budget, self.home)

    @cached_property
    def limit(self) -> int:
        """The memory of all the devices that one replica is split over."""
        return self.ceiling.limit * min(self.shards, self._devices)

    @property
    def copies(self) -> int:
        """How many replicas share those devices."""
        return ceil(self.replicas / max(1, self._devices // self.shards))

    @cached_property
    def _devices(self) -> int:
        return max(1, len(visible_gpus())) * (1 + self.workers)

    def fit(self, weights: Weights, metadata: Metadata, table: ModelTable, drafter: Metadata | None = None) -> Fit:
        """Goes by the ceiling's fixed limit, so that other programs do not change the choice of weights."""
        from lungfish.memory import geometry  # Slow to import.

        config, added = metadata.config, drafter.size if drafter else 0
        if config.get("model_type") == HEAD_TYPE:
            # Its config describes the model that it serves.
            return Fit(weights, metadata.size, context=None, wanted=0, config=config)
        context: int | None
        try:
            footprint = geometry.rough_footprint(config, metadata.size, table.kv_bits, self.device)
            if drafter:
                footprint = geometry.with_drafter(footprint, drafter.config, added, self.device)
            left = self.limit - (self.copies - 1) * footprint.weights
            context = geometry.context_within(config, footprint, left, self.device)
        except geometry.UnknownGeometryError:
            context = None if (metadata.size + added) * self.copies < self.limit else 0
        wanted = min(table.context or table.min_context, geometry.context_limit(config))
        return Fit(weights, metadata.size, context, wanted, added, config)
