"""What this machine has room for, judged without MLX."""

from functools import cached_property
from math import ceil

from lungfish.device import DeviceKind, device_kind, visible_gpus
from lungfish.memory.ceiling import Ceiling, machine_ceiling
from lungfish.models.choice import Fit
from lungfish.models.config import ModelTable
from lungfish.models.weights import Metadata, Weights


class Machine:
    def __init__(self, budget: int | None, shards: int = 1, workers: int = 0, replicas: int = 1) -> None:
        self._replicas = replicas
        self._shards = shards
        self._workers = workers
        self._budget = budget

    @cached_property
    def device(self) -> DeviceKind:
        return device_kind()

    @cached_property
    def ceiling(self) -> Ceiling:
        return machine_ceiling(self._budget)

    @cached_property
    def limit(self) -> int:
        """Of all the devices that one copy is split over."""
        return self.ceiling.limit * min(self._shards, self._devices)

    @cached_property
    def copies(self) -> int:
        """How many replicas share those devices."""
        return ceil(self._replicas / max(1, self._devices // self._shards))

    @cached_property
    def _devices(self) -> int:
        """Workers are taken to be like this machine."""
        return max(1, len(visible_gpus())) * (1 + self._workers)

    def fit(self, weights: Weights, metadata: Metadata, table: ModelTable) -> Fit:
        """Goes by the ceiling's fixed limit, so that what is open today does not change the choice of weights."""
        from lungfish.memory.geometry import UnknownGeometryError, context_limit, context_within  # Slow to import.

        config, held, limit = metadata.config, metadata.size * self.copies, self.limit
        context: int | None
        try:
            context = context_within(config, held, table.kv_bits, limit, self.device)
        except UnknownGeometryError:
            context = None if held < limit else 0
        return Fit(weights, metadata.size, context, min(table.context or table.min_context, context_limit(config)))
