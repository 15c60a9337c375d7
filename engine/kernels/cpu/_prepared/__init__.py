"""Products with a matrix that is packed once, in float32 or in bytes."""

from . import _product  # noqa: F401
from ._packing import prepare_matrix

__all__ = ["prepare_matrix"]
