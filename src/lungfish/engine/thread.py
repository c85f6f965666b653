"""The one thread that uses MLX. It runs calls in order, and steps the engine whenever it has none."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar

import trio

from lungfish.supervision.actor import Actor

T = TypeVar("T")

# A first use compiles kernels, which has taken 100 s on CUDA. An untuned CPU takes 0.2 s a token of a tiny model.
_PATIENCE = 180.0
_PATIENCE_PER_TOKEN = 1.0


class Stepper(Protocol):
    @property
    def busy(self) -> bool: ...

    @property
    def step_tokens(self) -> int: ...

    def step(self) -> None: ...


class EngineThread:
    def __init__(self, actor: Actor) -> None:
        self._loop: Stepper | None = None
        self._actor = actor
        # Bounded by its senders: the scheduler answers reports, and limits what it has persistence load.
        self._calls: SimpleQueue[Callable[[], object]] = SimpleQueue()

    async def run(self) -> None:
        """Ends only with a call's or a step's exception."""
        await trio.to_thread.run_sync(self._work, abandon_on_cancel=True)

    def drive(self, loop: Stepper) -> None:
        self._loop = loop

    def post(self, function: Callable[..., object], *arguments: Any) -> None:
        self._calls.put(partial(function, *arguments))

    async def call(self, function: Callable[..., T], *arguments: Any) -> T:
        result: Future[T] = Future()
        self.post(lambda: result.set_result(function(*arguments)))
        return await trio.to_thread.run_sync(result.result, abandon_on_cancel=True)

    def _work(self) -> None:
        while True:
            if self._loop is None:
                # Loading takes as long as the disk does.
                self._calls.get()()
            elif self._calls.empty() and self._loop.busy:
                with self._actor.deadline(_PATIENCE + _PATIENCE_PER_TOKEN * self._loop.step_tokens):
                    self._loop.step()
                self._actor.worked()
            else:
                self._run(self._calls.get())

    def _run(self, call: Callable[[], object]) -> None:
        with self._actor.deadline(_PATIENCE):
            call()
