"""Which models there are, which of their weights suit this machine, and how they get here."""

from lungfish.models.catalogue import TAG
from lungfish.models.serving import WrongModelError, expected_context, find, lookup, served

__all__ = ["TAG", "WrongModelError", "expected_context", "find", "lookup", "served"]
