"""What this machine has room for, judged without MLX."""

from functools import cached_property

from lungfish.memory.ceiling import Ceiling, machine_ceiling, machine_device
from lungfish.models.choice import Fit
from lungfish.models.config import ModelTable
from lungfish.models.weights import Metadata, Weights


class Machine:
    def __init__(self, budget: int | None, shards: int = 1) -> None:
        self._shards = shards
        self._budget = budget

    @cached_property
    def device(self) -> str:
        return machine_device()

    @cached_property
    def ceiling(self) -> Ceiling:
        return machine_ceiling(self._budget)

    @property
    def limit(self) -> int:
        """Takes every shard to have a machine like this one. The ranks check for themselves."""
        return self.ceiling.limit * self._shards

    def fit(self, weights: Weights, metadata: Metadata, table: ModelTable) -> Fit:
        """Goes by the ceiling's fixed limit, so that what is open today does not change the choice of weights."""
        from lungfish.memory.geometry import UnknownGeometryError, context_limit, context_within  # Slow to import.

        config, size, limit = metadata.config, metadata.size, self.limit
        context: int | None
        try:
            context = context_within(config, size, table.kv_bits, limit, self.device)
        except UnknownGeometryError:
            context = None if size < limit else 0
        return Fit(weights, size, context, min(table.context or table.min_context, context_limit(config)))
