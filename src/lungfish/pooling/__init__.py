"""Texts to tokens and jobs, for pooling models: those that give a vector or a score for each input."""
