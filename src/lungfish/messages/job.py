"""A request as tokens: all that a runner needs to build, or rebuild, a reply."""

from hashlib import shake_128
from typing import Literal, Self

from pydantic import Field

from lungfish.message import Message
from lungfish.messages.constraints import Constraints
from lungfish.tokens import TOKEN_BYTES

# What a runner makes for the first job that needs it, and keeps for later ones: grammars' tables, the vision tower.
Shared = Literal["tables", "tower"]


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


class Image(Message):
    """An image in a prompt. The tower's features take the place of the tokens in its `runs`."""

    digest: str  # Of all that those features depend on, beside the weights.
    runs: tuple[tuple[int, int], ...]  # The start and the end of each tile's tokens. A marker comes before each.
    size: tuple[int, int]  # The width and height that it is scaled to.
    patches: int  # The most that the tower takes at once.
    grid: tuple[int, int] | None = None  # Its tokens' rows and columns, if the model's positions follow them.
    whole: bool = False  # Its tokens see each other, so no chunk and no checkpoint may end among them.
    file: bytes = Field(default=b"", repr=False)  # Left out for a runner that restores the state after it.

    @property
    def start(self) -> int:
        return self.runs[0][0]

    @property
    def end(self) -> int:
        return self.runs[-1][1]


class Inputs(Message):
    """Makes a job one for a pooling model. Its prompt is these inputs, one after another, and it has no reply."""

    lengths: tuple[int, ...]  # The longest first.
    second_segments: tuple[int, ...]  # Where each pair's begins. 0 where there is none.
    dimensions: int | None = None  # Each result is cut to these.


class Job(Message):
    """Every actor can tell from the tokens alone where its reply ends."""

    id: str
    model: str
    stamp: str | None = None  # Of the model's files. A runner that loaded others never gets this job.
    prompt: bytes
    inputs: Inputs | None = None
    max_tokens: int  # At least 1, and clamped to the context.
    stop_tokens: frozenset[int]
    sampling: Sampling
    constraints: Constraints = Constraints()
    images: tuple[Image, ...] = ()
    scores_prompt: bool = False  # Each token of the prompt but the first gets `Logprobs` too.
    # Prompt lengths that a later prompt is likely to share, so worth a checkpoint. 0 where there is none.
    system_end: int = 0
    history_end: int = 0  # Just before the generation prompt.

    @property
    def images_end(self) -> int:
        """Where another question about the same images can start."""
        return self.images[-1].end if self.images else 0

    def keyed_prompt(self) -> bytes:
        """What the cache's keys hash. Every image has the same tokens, so here its digest is spread over them."""
        keyed = bytearray(self.prompt)
        for image in self.images:
            # From its marker on, so that even a prefix with one token of it has 64 bits of the digest.
            start, end = (image.start - 1) * TOKEN_BYTES, image.end * TOKEN_BYTES
            keyed[start:end] = shake_128(image.digest.encode()).digest(end - start)
        return bytes(keyed)

    def after(self, computed: int) -> Self:
        """For a sequence that starts with that many tokens computed."""
        images = tuple(it if it.end > computed else it.model_copy(update={"file": b""}) for it in self.images)
        return self.model_copy(update={"images": images}) if images else self

    def shared(self, computed: int = 0) -> frozenset[Shared]:
        """What its sequence needs from there on."""
        needs: dict[Shared, object] = {"tables": self.constraints.grammar, "tower": self.images_end > computed}
        return frozenset(name for name, needed in needs.items() if needed)

    def ends_at(self, length: int, token: int) -> bool:
        """Whether a reply of that length, with that last token, is complete."""
        return length >= self.max_tokens or (length > 0 and token in self.stop_tokens)
