"""Measures what a drafter gains or costs, through real servers that take turns."""
