"""A request as tokens: all that a runner needs to build, or rebuild, a reply."""

from lungfish.message import Message
from lungfish.messages.constraints import Constraints


class Sampling(Message):
    """Settled sampling settings. Each default turns its rule off."""

    seed: int  # 0 to 2**64 - 1. The random key of a token is a function of this and its position.
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    logprobs: int | None = None  # How many alternatives to report with each token's log-probability.

    @property
    def adjusts(self) -> bool:
        """Whether it has a bias or a penalty."""
        return bool(self.logit_bias or self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


class Logprobs(Message):
    chosen: float
    top: tuple[tuple[int, float], ...]  # (token, log-probability), likeliest first


class Job(Message):
    """Every actor can tell from the tokens alone where its reply ends."""

    id: str
    model: str
    stamp: str | None = None  # Of the model's files. A runner that loaded others never gets this job.
    prompt: bytes
    max_tokens: int  # At least 1, and clamped to the context.
    stop_tokens: frozenset[int]
    sampling: Sampling
    constraints: Constraints = Constraints()
    # Prompt lengths that a later prompt is likely to share, so worth a checkpoint. 0 where there is none.
    system_end: int = 0
    history_end: int = 0  # Just before the generation prompt.

    def ends_at(self, length: int, token: int) -> bool:
        """Whether a reply of that length, with that last token, is complete."""
        return length >= self.max_tokens or (length > 0 and token in self.stop_tokens)
