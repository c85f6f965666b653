"""A child as the supervisor sees it, on this machine or on a worker."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Callable

import trio

from lungfish.messages.control import FromChild, StandingBy, ToChild
from lungfish.messages.ends import ActorName


class Child(ABC):
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.standing_by = trio.Event()
        self.gone = trio.Event()
        self.cause = ""  # Of its death.
        self._handler: Callable[[FromChild], None] = lambda _message: None

    def forward_to(self, handler: Callable[[FromChild], None]) -> None:
        """From now on its messages go there. A spare gets another handler when it becomes a runner."""
        self._handler = handler

    def _on_message(self, message: FromChild) -> None:
        if isinstance(message, StandingBy):
            self.standing_by.set()
        self._handler(message)

    @abstractmethod
    def send(self, message: ToChild) -> None: ...

    @abstractmethod
    def wire(self, peer: ActorName, connection: socket.socket) -> None:
        """Hands over one end of a new link."""

    @abstractmethod
    def kill(self, cause: str) -> None: ...
