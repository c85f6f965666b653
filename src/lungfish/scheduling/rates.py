"""How fast a runner prefills and loads, and the choices that follow from it."""

from collections import deque

from lungfish.memory.chunks import MIN_CHUNK
from lungfish.messages.runner import Chunk
from lungfish.scheduling.chunk_size import ChunkSizer
from lungfish.scheduling.chunk_time import Timing

# Recomputing takes the device from everyone else, so it must win clearly.
_LOAD_TOLERANCE = 1.5
_LOAD_GRACE_SECONDS = 0.5
_LEAST_MEASURED_BYTES = 8 << 20


class Rates:
    def __init__(self) -> None:
        self._remembered = 0.0  # From an earlier server, for the first prompt after a restart.
        # The best of a few, since a first use of a shape pays for compiling its kernels.
        self._prefill_rates: deque[float] = deque(maxlen=4)
        self._sizer = ChunkSizer()
        self._loaded_bytes = 0.0
        self._load_seconds = 0.0

    @property
    def prefill(self) -> float:
        """In tokens a second, or 0 while it is unknown."""
        return max(self._prefill_rates, default=self._remembered)

    def recall(self, prefill: float) -> None:
        self._remembered = prefill

    def prefilled(self, chunk: Chunk) -> bool:
        """Tells whether the rate has moved far enough to be worth remembering anew."""
        if chunk.tokens >= MIN_CHUNK and chunk.seconds > 0:
            self._prefill_rates.append(chunk.tokens / chunk.seconds)
            if chunk.prompts == 1:  # Otherwise `context` is true of only some of its tokens.
                self._sizer.observe(Timing(chunk.tokens, chunk.context - chunk.tokens, chunk.seconds))
        outdated = not self._remembered / 2 <= self.prefill <= self._remembered * 2
        if outdated:
            self._remembered = self.prefill
        return outdated

    def loaded(self, size: int, seconds: float) -> None:
        """Moving sums, in which old loads fade."""
        self._loaded_bytes = 0.98 * self._loaded_bytes + size
        self._load_seconds = 0.98 * self._load_seconds + seconds

    def chunk(self, context: int, beside_streams: bool) -> int:
        return self._sizer.size(context, beside_streams, self.prefill)

    def prefers_loading(self, size: int, tokens: int) -> bool:
        """Whether to read `size` bytes rather than compute `tokens` again."""
        if not self.prefill or self._loaded_bytes < _LEAST_MEASURED_BYTES:
            return True
        loading = size * self._load_seconds / self._loaded_bytes
        return loading <= _LOAD_TOLERANCE * tokens / self.prefill + _LOAD_GRACE_SECONDS
