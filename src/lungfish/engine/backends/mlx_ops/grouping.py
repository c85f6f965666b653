"""Decides which sequences' state is stacked, and keeps the stacks from step to step."""

from collections.abc import Sequence
from itertools import groupby

from lungfish.engine.backends.mlx_ops.layers import Holders
from lungfish.engine.state import State
from lungfish.engine.state.stack import Stack

# Longer KV is never stacked. Copying it when the batch changes would cost more than its own few ops do.
MOST_STACKED = 2048


def runs_of(states: Sequence[State]) -> list[list[State]]:
    """Runs of states whose KV buffers have one size, and so stack with no padding."""
    runs = []
    for capacity, group in groupby(states, lambda state: state.capacity):
        run = list(group)
        runs += [run] if capacity <= MOST_STACKED else [[state] for state in run]
    return runs


class Stacks:
    def __init__(self) -> None:
        self._runs: list[list[State]] = []
        self._holders: list[Holders] = []
        self._stacks: dict[tuple[int, ...], Stack] = {}  # By the identities of their layers.

    def holders(self, runs: list[list[State]]) -> list[Holders]:
        """For each layer, what holds the KV of each run, or the recurrent state of all. They last for the next step."""
        if runs == self._runs:
            return self._holders
        everyone = [state for run in runs for state in run]
        if len(everyone) == 1 and not any(everyone[0] in run for run in self._runs):
            return [[layer] for layer in everyone[0].layers]  # As for a chunk, between two steps of a batch.
        groups = [
            [[state.layers[number] for state in run] for run in ([everyone] if layer.recurrent else runs)]
            for number, layer in enumerate(everyone[0].layers)
        ]
        wanted = {tuple(map(id, group)): group for layer in groups for group in layer if len(group) > 1}
        for key in [key for key in self._stacks if key not in wanted]:
            self._stacks.pop(key).separate()
        self._stacks = {key: self._stacks.get(key) or Stack(group) for key, group in wanted.items()}
        self._holders = [[self._stacks.get(tuple(map(id, group)), group[0]) for group in layer] for layer in groups]
        self._runs = runs
        return self._holders

    def separate(self) -> None:
        self._runs, self._holders = [], []
        while self._stacks:
            self._stacks.popitem()[1].separate()
