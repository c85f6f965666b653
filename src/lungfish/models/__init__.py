"""Which models there are, which of their weights suit this machine, and how they get here."""

from lungfish.models.serving import lookup, served

__all__ = ["lookup", "served"]
