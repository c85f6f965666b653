"""Typed, framed connections between processes."""
