"""More than one runner for a model: where they go, and the workers that run them on other machines."""
