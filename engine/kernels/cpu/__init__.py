"""Threaded SIMD kernels for the CPU. Importing this registers them."""

from . import _attention, _fused, _products, _routing, _rows  # noqa: F401
