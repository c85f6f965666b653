"""Who runs, where and how far. Pure: no I/O, clock or MLX."""
