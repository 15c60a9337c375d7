"""Runs compiled kernels on the engine's one pool of threads."""
