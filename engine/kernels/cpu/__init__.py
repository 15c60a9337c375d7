"""Threaded SIMD kernels for the CPU. Importing this registers them."""

from . import _attention, _attention_backward, _fused, _linear, _rows  # noqa: F401
