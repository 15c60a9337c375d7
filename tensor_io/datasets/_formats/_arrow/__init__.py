"""The formats that pyarrow decodes."""

from ._ipc import ARROW
from ._parquet import PARQUET

__all__ = ["ARROW", "PARQUET"]
