"""Apple silicon, on MLX's own ops."""

from lungfish.engine.backends.base import Backend


class MetalBackend(Backend):
    device = "metal"
    compute_path = "Metal, pipelined decode"
    pipelined = True
    mlx_ops = True

    def conditions(self) -> str:
        import mlx.core as mx

        return f"{self.compute_path} on {mx.device_info()['device_name']}"  # A home folder may move to another Mac.
