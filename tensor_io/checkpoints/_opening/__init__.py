"""From a URL to an open checkpoint: finding its files, alone or with other ranks."""

from ._agreement import opening_together
from ._open import open_checkpoint, open_with_companions

__all__ = [
    "open_checkpoint",
    "open_with_companions",
    "opening_together",
]
