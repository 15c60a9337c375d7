"""Threaded SIMD kernels for the CPU. Importing this registers them."""

from . import _attention, _fused, _products, _recurrent, _routing, _rows, _windows  # noqa: F401
