"""What shapes a reply besides sampling. A runner rebuilds its state by replaying the reply's tokens."""

from lungfish.message import Message


class ThinkingBudget(Message):
    tokens: int
    open: str
    close: str
    opened: bool  # By the prompt.
    closing: tuple[int, ...]  # The tokens that end the thought.
    ends_on_newline: bool  # Whether the template writes one between a thought and its closing marker.


class Constraints(Message):
    grammar: str | None = None  # In llguidance's Lark syntax, for the whole reply, thought included.
    markers: frozenset[str] = frozenset()  # The special tokens that the grammar may spell.
    budget: ThinkingBudget | None = None
