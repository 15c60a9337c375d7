"""Pickles that version 0.1 wrote look here for these classes. Nothing else imports this."""

from ._core import EagerTensor, Literal, Weight

__all__ = ["EagerTensor", "Literal", "Weight"]
