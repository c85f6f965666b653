"""One attempt at a request, as a runner holds it."""

from array import array

from lungfish.engine.accuracy import Accuracy
from lungfish.engine.constraints import Constrainers
from lungfish.engine.forward.batch import Row
from lungfish.engine.lookup import PromptLookup
from lungfish.engine.sampling import Adjuster
from lungfish.engine.state import State
from lungfish.engine.vision.prompt import PromptImages
from lungfish.engine.vision.vision import Vision
from lungfish.messages.footprint import MAX_SCORED
from lungfish.messages.runner import Lease, Start
from lungfish.tokens import TOKEN_BYTES, count


class Sequence:
    """`state.computed` catches up with `tokens`. The step that computes the last of them draws the next."""

    def __init__(self, start: Start, state: State, constrainers: Constrainers, vision: Vision, vocabulary: int) -> None:
        self.attempt = start.attempt
        self.job = job = start.job
        self.state = state
        self.tokens = array("I", job.prompt + start.reply)  # A list would take ten times the memory.
        self.prompt_length = count(job.prompt)
        # MLX does not check an index, and would read outside the embeddings.
        if (largest := max(self.tokens)) >= vocabulary:
            raise ValueError(f"The prompt holds token {largest}, and the model has only {vocabulary} tokens.")
        prompt, reply = self.tokens[: self.prompt_length], self.tokens[self.prompt_length :]
        self.constrainer = constrainers.start(job, reply)
        self.adjuster = Adjuster(job.sampling, prompt, reply, vocabulary)
        self.lookup = PromptLookup(job.prompt + start.reply)
        self.accuracy = Accuracy(memory=50)  # Of the drafter, on this reply.
        # Whether its logits are changed before each draw, by rules that must know the tokens before.
        self.ruled = job.sampling.adjusts or bool(job.constraints.grammar)
        self.images = PromptImages(job.images, vision)
        self.lease = Lease(attempt=start.attempt, until=0, chunk=0)
        self.halted = False

    @property
    def complete(self) -> bool:
        return self.job.ends_at(len(self.tokens) - self.prompt_length, self.tokens[-1])

    @property
    def scoring(self) -> bool:
        """Whether its chunks give logits. Once it has a reply, the prompt's scores have all been sent."""
        return self.job.scores_prompt and len(self.tokens) == self.prompt_length

    @property
    def prefill_room(self) -> int:
        """The last known token is left to a decode step, so that only `scoring` needs the vocabulary head."""
        limit = min(len(self.tokens) - 1, self.lease.until, self._next_snapshot())
        if self.scoring:
            limit = min(limit, self.state.computed + MAX_SCORED)
        return 0 if self.halted else self.images.room(self.state.computed, limit)

    @property
    def awaits_tower(self) -> bool:
        return self.images.waiting(self.state.computed) and self.prefill_room > 0

    @property
    def decode_room(self) -> int:
        """How many tokens it may draw from here, on top of any that is still on the device."""
        if self.halted or self.state.computed < len(self.tokens) - 1:
            return 0
        limit = min(self.lease.until, self.prompt_length + self.job.max_tokens - 1)
        return max(0, limit - self.state.computed)

    @property
    def draft_room(self) -> int:
        """The widest step that it may take. One that may be taken back must end short of a snapshot."""
        return min(self.decode_room, self._next_snapshot() - self.state.computed - 1)

    def renew(self, lease: Lease) -> None:
        self.lease = lease

    def halt(self) -> None:
        self.halted = True
        self.images.free()

    def row(self, length: int, wants_logits: bool = True) -> Row:
        """Its next tokens, which are text."""
        return Row(self.state, length, wants_logits, self.images.shift(self.state.computed))

    def keyed_tokens(self) -> bytes:
        """The computed ones, as the cache's keys hash them."""
        keyed = self.job.keyed_prompt() + self.tokens[self.prompt_length :].tobytes()
        return keyed[: self.state.computed * TOKEN_BYTES]

    @property
    def reserved(self) -> int:
        """The ledger holds the state of that many tokens."""
        return max(self.lease.reserved, self.lease.until)

    def reserve(self) -> None:
        self.state.reserve(self.reserved)

    def accept(self, sampled: int) -> int:
        """Adds a token to the reply, and returns it. The constrainer may put another in its place."""
        token = self.constrainer.accept(sampled)
        self.tokens.append(token)
        self.adjuster.count(token)
        self.lookup.append(token)
        self.accuracy.fade(1)
        return token

    def _next_snapshot(self) -> int:
        return min((at for at in self.lease.snapshots if at > self.state.computed), default=self.lease.until + 1)
