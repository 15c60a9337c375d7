"""Refuses a read that would make far more bytes than the checkpoint's files can honestly hold."""

import math
from collections.abc import Iterable

from ..._errors import FormatError
from .._layout import Strided, box_shape
from ._batches import Part

_MAX_RATIO = 1100  # just above deflate's, so that any zip or gzip of zeros passes
_FREE_BYTES = 2**28


def require_bounded(parts: Iterable[Part], *, file_bytes: int, url: str, copies: bool) -> None:
    """Without `copies`, a view costs nothing, however often it repeats its elements."""
    wanted = sum(
        math.prod(box_shape(box)) * entry.spec.dtype.itemsize
        for entry, box in parts
        if copies or not isinstance(entry, Strided)
    )
    if wanted > _FREE_BYTES + _MAX_RATIO * file_bytes:
        raise FormatError(
            f"the tensors wanted of {url} would take {wanted:,} bytes, over {_MAX_RATIO:,} times "
            f"the {file_bytes:,} that it stores; if you trust it, read them through `slice`"
        )
