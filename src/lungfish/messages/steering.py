"""What shapes a reply besides sampling. A runner rebuilds its state by replaying the reply's tokens."""

from lungfish.messages.base import Message


class Steering(Message):
    grammar: str | None = None
