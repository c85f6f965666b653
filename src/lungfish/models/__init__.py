"""Which models there are, which of their weights suit this machine, and how they get here."""

from lungfish.models.serving import WrongModelError, find, lookup, served

__all__ = ["WrongModelError", "find", "lookup", "served"]
