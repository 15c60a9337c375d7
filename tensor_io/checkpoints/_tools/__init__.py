"""The work of `millpond inspect` and `millpond convert`."""

from ._convert import convert_checkpoint
from ._report import summarize

__all__ = ["convert_checkpoint", "summarize"]
