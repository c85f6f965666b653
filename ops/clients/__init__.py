"""Trials of the real coding agents against a real server."""
