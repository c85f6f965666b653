"""What this machine has room for, judged without MLX."""

from functools import cached_property

from lungfish.memory.ceiling import Ceiling, machine_ceiling, machine_device
from lungfish.models.choice import Fit
from lungfish.models.config import ModelTable
from lungfish.models.weights import Metadata, Weights


class Machine:
    def __init__(self, budget: int | None) -> None:
        self._budget = budget

    @cached_property
    def has_gpu(self) -> bool:
        return machine_device() != "cpu"

    @cached_property
    def ceiling(self) -> Ceiling:
        return machine_ceiling(self._budget)

    def fit(self, weights: Weights, metadata: Metadata, table: ModelTable) -> Fit:
        """Goes by the ceiling's fixed limit, so that what is open today does not change the choice of weights."""
        return Fit(weights, metadata.size, None if metadata.size < self.ceiling.limit else 0, table.min_context)
