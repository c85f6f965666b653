"""`lungfish selftest`: takes a real server through a few trials, and judges what it did against mlx-lm."""
