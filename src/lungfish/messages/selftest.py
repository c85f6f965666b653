"""What `lungfish selftest` asks of the children that load the model without a server, and their answers."""

from typing import Literal

from lungfish.message import Message
from lungfish.settings import Settings

Scores = dict[int, float]  # The log-probabilities of a few tokens at one position.
# Of a server's activations. With "int8" they are float32, but are rounded as they meet 4-bit and 8-bit weights.
Precision = Literal["half", "float32", "int8"]


class Reply(Message):
    """A server's greedy choices among the `allowed` tokens."""

    prompt: tuple[int, ...]
    allowed: frozenset[int]
    tokens: tuple[int, ...]
    scores: tuple[Scores, ...]  # For each of `tokens`: its own and the likeliest.
    cached: int = 0  # Of the prompt.


class Speed(Message):
    prompt: int  # The tokens that `prefill` was timed on.
    prefill: float | None  # In tokens a second, up to the first token of the reply.
    decode: float
    busy: bool = False  # Other programs were using most of the processors.


class Weigh(Message):
    """Asks for the `Peak` of a request with a prompt of that length."""

    settings: Settings
    prompt: int


class Peak(Message):
    """A runner's memory in bytes, over one request."""

    idle: int
    measured: int
    predicted: int
    precision: Precision


class Compare(Message):
    """Asks for the `Reference`."""

    settings: Settings
    replies: tuple[Reply, ...]
    precision: Precision
    prompt: tuple[int, ...]  # To time.


class Expected(Message):
    """mlx-lm's scores for the tokens of a reply's, given the same tokens before."""

    exact: tuple[Scores, ...]  # With float32 activations.
    rounded: tuple[Scores, ...]  # In the server's precision.


class Reference(Message):
    expected: tuple[Expected, ...]
    experts: bool  # Whether the model has any.
    speed: Speed
