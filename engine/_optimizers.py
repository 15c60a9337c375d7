"""Pickles that version 0.1 wrote look here for these classes. Nothing else imports this."""

from ._training import SGD, AdamW

__all__ = ["SGD", "AdamW"]
