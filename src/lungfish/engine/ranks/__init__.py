"""One model split over several runners, with MLX's collectives and mlx-lm's sharding."""
