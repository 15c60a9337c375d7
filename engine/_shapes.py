"""Pickles that version 0.1 wrote look here for these classes. Nothing else imports this."""

from ._core import TensorSpec

__all__ = ["TensorSpec"]
