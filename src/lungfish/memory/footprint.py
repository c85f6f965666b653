"""What a loaded model needs, in bytes. The runner measures it; the scheduler and admission plan with it."""

from lungfish.cache.entry import BLOCK, Entry
from lungfish.messages.base import Message


class Footprint(Message):
    weights: int  # All that an idle runner holds.
    kv_per_token: int
    snapshot: int = 0  # State that cannot be cut back.
    scratch_per_token: int = 0
    scores_per_pair: int = 0

    def state(self, tokens: int) -> int:
        """A live sequence with that many tokens computed, spare capacity included."""
        return self.kv_per_token * -(-tokens // BLOCK) * BLOCK + self.snapshot

    def snapshot_at(self, position: int) -> int:
        return self.snapshot

    def entry(self, entry: Entry) -> int:
        kv = self.kv_per_token * (entry.end - entry.start)
        return kv if entry.kind == "block" else kv + self.snapshot_at(entry.end)

    def prefill(self, chunk: int, context: int) -> int:
        """The transient peak of one chunk that ends at `context`."""
        return chunk * (self.scratch_per_token + self.scores_per_pair * context)

    def decode(self, batch: int, context: int) -> int:
        """The transient peak of one step of `batch` sequences, the longest of which has `context` tokens."""
        return self.prefill(batch, context)
