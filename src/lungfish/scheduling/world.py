"""All that the scheduling code knows of the outside. The scheduler actor is one world, and a simulation another."""

from typing import Protocol

from lungfish.memory.geometry import StartNeeds
from lungfish.messages.control import FromChild
from lungfish.messages.persistence import Order
from lungfish.messages.runner import Command
from lungfish.messages.scheduler import ToFront
from lungfish.settings import ModelSpec


class World(Protocol):
    @property
    def now(self) -> float: ...

    def to_front(self, message: ToFront) -> None: ...

    def to_runner(self, runner: int, command: Command) -> None: ...

    def to_persistence(self, order: Order) -> None: ...

    def to_supervisor(self, message: FromChild) -> None: ...

    def weights_on_disk(self, model: ModelSpec) -> int: ...

    def rough_start(self, model: ModelSpec) -> StartNeeds:
        """By an estimate from its files."""

    def recall_rate(self, setup: str) -> float:
        """The prefill rate that was last remembered for a setup, or 0."""

    def remember_rate(self, setup: str, rate: float) -> None: ...

    def log(self, event: str, *, warning: bool = False, **facts: object) -> None: ...
