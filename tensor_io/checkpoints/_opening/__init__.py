"""From a URL to an open checkpoint: finding its files, alone or with other ranks."""

from ._agreement import opening_together
from ._locate import CHECKPOINT_SUFFIXES, SAVED_SHARD
from ._open import open_checkpoint, open_with_companions

__all__ = [
    "CHECKPOINT_SUFFIXES",
    "SAVED_SHARD",
    "open_checkpoint",
    "open_with_companions",
    "opening_together",
]
