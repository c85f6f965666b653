"""A seeded, time-bounded chaos soak: `python -m ops.soak --help`."""
