"""From a URL to an open checkpoint: finding its files, alone or with other ranks."""

from ._agreement import opening_together
from ._locate import SeveralCheckpointsError
from ._open import is_plain_name, open_checkpoint, open_with_companions

__all__ = [
    "SeveralCheckpointsError",
    "is_plain_name",
    "open_checkpoint",
    "open_with_companions",
    "opening_together",
]
