"""More than one runner for a model: which machines there are, how they are reached, and what goes on each."""
