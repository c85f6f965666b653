"""A request as the scheduler knows it: its tokens, its place, and its standing under the retry rule."""

from dataclasses import dataclass, field

from lungfish.cache.chain import Chain
from lungfish.memory.chunks import MIN_CHUNK
from lungfish.messages.job import Job
from lungfish.messages.retries import Retries
from lungfish.scheduling.pace import MAX_CHUNK
from lungfish.tokens import TOKEN_BYTES, count, unpack


@dataclass(eq=False)
class Request:
    job: Job
    arrival: int
    retries: Retries = field(default_factory=Retries)
    chunk_limit: int = MAX_CHUNK
    paused: bool = False
    ended: bool = False
    yielding_since: float | None = None  # When it first held back, for others' entries to reach the disk.
    squeezed_since: float | None = None  # When it first could not fit even alone.
    chain: Chain = field(init=False)

    def __post_init__(self) -> None:
        self.chain = Chain(self.job.prompt, self.job.system_end)

    @property
    def prompt_length(self) -> int:
        return count(self.job.prompt)

    @property
    def known(self) -> int:
        return len(self.chain)

    @property
    def reply(self) -> bytes:
        return bytes(self.chain.tokens[len(self.job.prompt) :])

    @property
    def last_position(self) -> int:
        """The most tokens that it can need computed: the last of a reply is never fed back."""
        return self.prompt_length + self.job.max_tokens - 1

    @property
    def complete(self) -> bool:
        [last] = unpack(bytes(self.chain.tokens[-TOKEN_BYTES:]))
        return self.job.ends_at(self.known - self.prompt_length, last)

    @property
    def alone(self) -> bool:
        return self.retries.alone

    def ran_out_of_memory(self, chunk: int) -> None:
        """From now on its chunks are at most a quarter of that, and still a power of two."""
        quarter = max(MIN_CHUNK, min(chunk, self.chunk_limit) // 4)
        self.chunk_limit = 1 << (quarter.bit_length() - 1)
