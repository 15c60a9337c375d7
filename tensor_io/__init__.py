"""Checkpoints and datasets, read lazily through the cache."""
