"""Measures Lungfish and its peers in turn, over HTTP, on the same model and prompts. See docs/performance.md."""
