"""The ways to take a step: on a back end's own ops, or with mlx-lm's model code, batched or one sequence at a time."""
