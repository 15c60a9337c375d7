"""Attention and its gradient. Importing this registers their kernels."""

from . import _backward, _forward, _joined  # noqa: F401
