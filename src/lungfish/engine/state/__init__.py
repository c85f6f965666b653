"""A sequence's live state, and the RAM tier of the prompt cache. All of it belongs to the one MLX thread."""

from lungfish.engine.state.layout import Layout
from lungfish.engine.state.ram import AbsentError, RamTier
from lungfish.engine.state.sequence import Buffers, DraftState, State
from lungfish.engine.state.setup import setup_of

__all__ = ["AbsentError", "Buffers", "DraftState", "Layout", "RamTier", "State", "setup_of"]
