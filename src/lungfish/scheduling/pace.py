"""How fast a runner prefills and loads, and the choices that follow from it."""

from collections import deque

from lungfish.memory.chunks import MIN_CHUNK
from lungfish.messages.runner import Chunk

MAX_CHUNK = 2048
_FIRST_CHUNK = 256

# How long one chunk may keep a runner from its streams, and from a cancellation or a save.
_SECONDS_BESIDE_STREAMS = 0.4
_SECONDS_ALONE = 2.0

# Recomputing takes the device from everyone else, so it must win clearly.
_LOAD_TOLERANCE = 1.5
_LOAD_GRACE_SECONDS = 0.5
_LEAST_MEASURED_BYTES = 8 << 20


class Pace:
    def __init__(self) -> None:
        self.remembered_rate = 0.0  # From an earlier server, for the first prompt after a restart.
        # The best of a few, since a first use of a shape pays for compiling its kernels.
        self._prefill_rates: deque[float] = deque(maxlen=4)
        self._loaded_bytes = 0.0
        self._load_seconds = 0.0

    @property
    def prefill_rate(self) -> float:
        """In tokens a second, or 0 while it is unknown."""
        return max(self._prefill_rates, default=self.remembered_rate)

    def prefilled(self, chunk: Chunk) -> bool:
        """Tells whether `remembered_rate` has changed, which is seldom."""
        if chunk.tokens >= MIN_CHUNK and chunk.seconds > 0:
            self._prefill_rates.append(chunk.tokens / chunk.seconds)
        outdated = not self.remembered_rate / 2 <= self.prefill_rate <= self.remembered_rate * 2
        if outdated:
            self.remembered_rate = self.prefill_rate
        return outdated

    def loaded(self, size: int, seconds: float) -> None:
        self._loaded_bytes = 0.98 * self._loaded_bytes + size
        self._load_seconds = 0.98 * self._load_seconds + seconds

    def chunk(self, beside_streams: bool) -> int:
        """A power of two, so that shapes recur."""
        if not self.prefill_rate:
            return _FIRST_CHUNK
        tokens = int(self.prefill_rate * (_SECONDS_BESIDE_STREAMS if beside_streams else _SECONDS_ALONE))
        return 1 << min(MAX_CHUNK, max(MIN_CHUNK, tokens)).bit_length() - 1

    def prefers_loading(self, size: int, tokens: int) -> bool:
        """Whether to read `size` bytes rather than compute `tokens` again."""
        if not self.prefill_rate or self._loaded_bytes < _LEAST_MEASURED_BYTES:
            return True
        loading = size * self._load_seconds / self._loaded_bytes
        return loading <= _LOAD_TOLERANCE * tokens / self.prefill_rate + _LOAD_GRACE_SECONDS
