"""The link between the front and the scheduler."""

from lungfish.message import Message
from lungfish.messages.ends import End
from lungfish.messages.footprint import Capacity
from lungfish.messages.job import Job, Logprobs
from lungfish.messages.refusal import Refusal
from lungfish.messages.retries import Retries
from lungfish.messages.status import Status
from lungfish.settings import ModelSpec


class Open(Message):
    """Asks for `Opened` or `NotOpened`. It comes before a model's first request on each new link."""

    model: ModelSpec


class Submit(Message):
    job: Job
    arrival: int  # Its place in the queue.
    follows: bool = False  # It is a later job of a request, which the queue's bound has let in already.


class Resubmit(Message):
    """A request that an earlier scheduler accepted. It skips the queue's bound."""

    job: Job
    arrival: int
    reply: bytes
    retries: Retries
    scored: int = 0  # How many `Logprobs` of its prompt the front has.


class Cancel(Message):
    id: str


class Pause(Message):
    """Stops, or starts again, the decoding of a request whose client is not reading."""

    id: str
    paused: bool


class KeepAlive(Message):
    """Takes the place of `--idle-timeout` for a loaded model, until it is stopped."""

    model: str
    seconds: float  # It may be 0 or infinite.


class Inspect(Message):
    """Asks for a `Status`."""


class Opened(Message):
    model: str
    capacity: Capacity


class NotOpened(Message):
    model: str
    message: str


class Accepted(Message):
    id: str


class Prefilled(Message):
    """Progress through the prompt, from the moment that a request starts to run. It comes before any token."""

    id: str
    computed: int
    cached: int  # Prompt tokens that came from the cache when it started.
    logprobs: tuple[Logprobs, ...] = ()  # The prompt's next ones, none of which has been sent before.


class Generated(Message):
    id: str
    position: int  # Of the first of `tokens`, counted from the start of the reply.
    tokens: bytes
    logprobs: tuple[Logprobs, ...] = ()


class Results(Message):
    """Ends a pooling job."""

    id: str
    values: bytes  # For each input in turn, its numbers as little-endian float32.


class Interrupted(Message):
    """The request's `retries` have changed. It goes on, and its client need not know."""

    id: str
    retries: Retries


class Failed(Message):
    """Ends a request, or refuses it when it comes in place of `Accepted`."""

    id: str
    refusal: Refusal


FromFront = Open | Submit | Resubmit | Cancel | Pause | KeepAlive | Inspect
News = Accepted | Prefilled | Generated | Results | Interrupted | Failed  # Of one job.
ToFront = Opened | NotOpened | News | Status

TO_SCHEDULER = End[FromFront, ToFront](peer="scheduler", receives=ToFront)
TO_FRONT = End[ToFront, FromFront](peer="front", receives=FromFront)
