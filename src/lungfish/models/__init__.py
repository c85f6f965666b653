"""Which models there are, which of their weights suit this machine, and how they get here."""

from lungfish.models.serving import TAG, WrongModelError, expected_context, find, lookup, served

__all__ = ["TAG", "WrongModelError", "expected_context", "find", "lookup", "served"]
