"""Errors that pass between the engine's parts. Nothing here imports MLX."""


class UnsupportedError(Exception):
    """A model has something that cannot be described, or that a back end has no op for."""
