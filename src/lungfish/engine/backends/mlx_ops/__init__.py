"""Runs a described model on MLX's own ops, and fewer of them than mlx-lm takes. It is the same code on every device."""

from lungfish.engine.backends.mlx_ops.forward import MlxForward

__all__ = ["MlxForward"]
