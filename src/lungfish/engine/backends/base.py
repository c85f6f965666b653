"""What differs between devices. The engine knows a device only through `Backend`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from lungfish.engine.errors import UnsupportedError
from lungfish.messages.job import Sampling

if TYPE_CHECKING:
    import mlx.core as mx
    import numpy as np
    from mlx import nn
    from numpy.typing import NDArray

    from lungfish.engine.architecture.layers import Decoder
    from lungfish.engine.arrays import Fetch
    from lungfish.engine.forward.tuned import Program
    from lungfish.engine.patches import TensorSource


class Backend:
    """MLX as it comes. Each device overrides what it can do better.

    A back end is made before MLX is imported, since MLX reads its variables and binds its libraries then.
    """

    device: str  # The same for runners that share memory.
    compute_path: str  # For the log and /status. It is final once `tune` has run.
    pipelined: bool = False  # Whether it pays to queue the next step with `async_eval` before reading this one.
    mlx_ops: bool = False  # Whether its fast path is on MLX's own ops, and not a `program`.
    rounds_inputs: bool = False  # Whether products with a tuned model's weights round their inputs to 8 bits.
    report_seconds: float = 0.03  # Steps within this time share a report. It is about two frames of a display.

    def conditions(self) -> str:
        """What a check or a measurement depends on, beside the build and the model."""
        return self.compute_path

    def read_weights(self, model: nn.Module, stored: Sequence[TensorSource]) -> None:
        """Brings the model's weights into memory. `stored` says where in its files they lie."""
        import mlx.core as mx

        mx.eval(model.parameters())

    def tune(self, model: nn.Module, room_bytes: int) -> None:
        """Puts its ops inside mlx-lm's model, and adds at most `room_bytes` to the weights."""

    def tune_encoder(self, model: nn.Module) -> None:
        """Puts its ops inside one of mlx-vlm's encoders or towers, whose weights are in memory."""

    def encoding(self) -> AbstractContextManager[object]:
        """Surrounds each call into such a model, with its evaluation. A CPU then holds at most 64 MiB of scores."""
        return nullcontext()

    def program(self, decoder: Decoder) -> Program:
        """A tuned model's whole step on its own ops. Raises UnsupportedError if it lacks one."""
        raise UnsupportedError("this back end runs no step on ops of its own")

    def sample(self, logits: mx.array, samplings: Sequence[Sampling], positions: Sequence[int]) -> mx.array:
        """A token for each row of `logits`. A position is the index of the token to draw, prompt included."""
        from lungfish.engine.sampling import sample_on_device

        return sample_on_device(logits, samplings, positions)

    def mask(self, logits: mx.array, bits: NDArray[np.uint8]) -> mx.array:
        """Rules out the logits whose bits are clear. A row of bits has whole words, and its lowest bit first.

        These are plain operations, since llguidance's own kernel is for Metal alone.
        """
        import mlx.core as mx
        import numpy as np

        allowed = np.unpackbits(bits, axis=1, count=logits.shape[1], bitorder="little").view(np.bool_)
        return mx.where(mx.array(allowed), logits, -mx.inf)  # type: ignore[arg-type]

    def fetch(self, tokens: mx.array) -> Fetch:
        """Reading them must not wait for any step that is queued later."""
        from lungfish.engine.arrays import Fetch

        return Fetch(tokens)

    def checking(self) -> AbstractContextManager[object]:
        """Surrounds the start-up check, whose few steps are not worth any compiling."""
        return nullcontext()

    def raise_errors(self) -> None:
        """Raises any error of the device that MLX would not report. Results are trusted only after this."""
