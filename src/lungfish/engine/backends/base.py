"""What differs between devices. The engine knows a device only through `Backend`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

if TYPE_CHECKING:
    import mlx.core as mx
    from mlx import nn

BackendName: TypeAlias = Literal["metal", "cuda", "cpu"]

# From (B, L) tokens, and for each of the B sequences its list of per-layer mlx-lm caches, to (B, L, vocab) logits.
# It advances each sequence's own caches by L. The logits of a long chunk cost nothing unless they are evaluated.
Forward: TypeAlias = Callable[["mx.array", Sequence[list[Any]]], "mx.array"]


@dataclass(frozen=True)
class Installation:
    """Which of MLX's builds is installed, and whether it can run at full speed."""

    backend: BackendName
    shortfall: str | None = None  # What is lost and how to get it. None: the fast path is available.


class Backend:
    """MLX as it comes. Each device overrides what it can do better.

    A back end is made before MLX is imported, since MLX reads its variables and binds its libraries then.
    """

    device: str  # The same for runners that share memory.
    compute_path: str  # For the log, /status and the prompt cache's setup. It is final once `tune` has run.
    pipelined: bool = False  # Whether it pays to queue the next step with `async_eval` before reading this one.
    report_seconds: float = 0.03  # Steps within this time share a report. It is about two frames of a display.

    def tune(self, model: nn.Module, room_bytes: int) -> None:
        """Widens or swaps the model's layers in place, adding at most `room_bytes` to its weights."""

    def chunk_size(self, wanted: int) -> int:
        """How many tokens to take in one step: at least one, and at most `wanted`."""
        return wanted

    def fast_forward(self, model: nn.Module) -> Forward | None:
        """A faster way to run the tuned model, if there is one. The engine checks it against the plain call."""
        return None
