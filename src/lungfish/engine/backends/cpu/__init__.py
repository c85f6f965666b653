"""Linux without a GPU."""

from lungfish.engine.backends.base import Backend
from lungfish.settings import Settings


def shortfall() -> str | None:
    return "The native CPU kernels are not built."


class CpuBackend(Backend):
    device = "cpu"
    compute_path = "stock MLX"

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
