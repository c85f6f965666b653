"""Apple silicon. Memory is left unwired, since wiring it has caused kernel panics."""

from lungfish.engine.backends.base import Backend


class MetalBackend(Backend):
    device = "metal"
    compute_path = "Metal, pipelined decode"
    pipelined = True
    mlx_ops = True
