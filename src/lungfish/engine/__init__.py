"""The model and its state. The only package that computes with MLX."""
