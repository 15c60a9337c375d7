"""What one import may spend. A few bytes of GraphDef can ask for any number of ops or values."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from .._node import Symbol

_FREE_OPS, _FILE_BYTES_PER_OP, MAX_OPS = 50_000, 4, 4_000_000
_FREE_BYTES, _BYTES_PER_FILE_BYTE = 256 * 2**20, 16


class Allowance:
    """Grows with the file, so that only a graph which expands far beyond its size is refused."""

    def __init__(self, file_bytes: int) -> None:
        self.max_ops = min(_FREE_OPS + file_bytes // _FILE_BYTES_PER_OP, MAX_OPS)
        self._max_bytes = _FREE_BYTES + file_bytes * _BYTES_PER_FILE_BYTE
        self._ops = self._bytes = 0
        self.values: dict[Symbol, np.ndarray | None] = {}  # so that none is worked out twice

    def spend(self, *, ops: int = 0, size: int = 0) -> None:
        self._ops, self._bytes = self._ops + max(ops, 0), self._bytes + max(size, 0)
        if self._ops > self.max_ops:
            raise ExpansionError(f"{self.max_ops:,} ops")
        if self._bytes > self._max_bytes:
            raise ExpansionError(f"{self._max_bytes:,} bytes of constants and names")


class ExpansionError(ValueError):
    def __init__(self, limit: str) -> None:
        super().__init__(
            f"this GraphDef expands past the limit for a file of its size, which is {limit}; "
            "freeze it with its functions inlined"
        )


_current: ContextVar[Allowance] = ContextVar("allowance")
allowance = _current.get


@contextmanager
def allowing(file_bytes: int) -> Iterator[None]:
    token = _current.set(Allowance(file_bytes))
    try:
        yield
    finally:
        _current.reset(token)
