"""For each chunk of a shard, a table of its records' sizes."""

import struct
import zlib
from collections.abc import Callable, Sequence

import numpy as np

from .....fs._access import Store
from ...._validation import DamageError

_PAGE_CHUNKS = 16
_PAGE_SIZES = struct.Struct(f"<{_PAGE_CHUNKS}I")


def pack_table(stops: Sequence[int] | np.ndarray) -> bytes:
    return zlib.compress(np.diff(stops, prepend=0).astype("<i8").tobytes(), 1)


def unpack_table(table: bytes, *, count: int, span_bytes: int) -> np.ndarray:
    """The stops of `count` records, which must lie within the span."""
    inflater = zlib.decompressobj()
    try:
        data = inflater.decompress(table, 8 * count + 1)
    except zlib.error as cause:
        raise DamageError(str(cause)) from cause
    if len(data) != 8 * count or not inflater.eof:
        raise DamageError(f"a table does not have {count:,} records")
    sizes = np.frombuffer(data, "<i8")
    if count and (sizes.min() < 0 or sizes.sum(dtype=float) > span_bytes):
        raise DamageError("a table's records do not fit their chunk")
    return sizes.cumsum()


class CachedTables:
    """Tables are cached a page at a time, since each write waits its turn with the blocks."""

    def __init__(self, store: Store, key_of_page: Callable[[int], str], chunk_count: int) -> None:
        self._store, self._key_of_page, self._chunk_count = store, key_of_page, chunk_count
        self._open_pages: dict[int, dict[int, bytes]] = {}  # tables by page and chunk

    def keep(self, chunk: int, table: bytes) -> None:
        page = chunk // _PAGE_CHUNKS
        members = range(self._chunk_count)[page * _PAGE_CHUNKS :][:_PAGE_CHUNKS]
        tables = self._open_pages.setdefault(page, {})
        tables[chunk] = table
        if len(tables) == len(members):
            parts = [tables[member] for member in members]
            sizes = [len(part) for part in parts] + [0] * (_PAGE_CHUNKS - len(parts))
            page_bytes = b"".join([_PAGE_SIZES.pack(*sizes), *parts])
            self._store.remember(self._key_of_page(page), page_bytes)
            self._open_pages.pop(page, None)

    def recall(self, chunk: int) -> bytes | None:
        page, place = divmod(chunk, _PAGE_CHUNKS)
        if (data := self._store.recall(self._key_of_page(page))) is None:
            return self._open_pages.get(page, {}).get(chunk)
        sizes = _PAGE_SIZES.unpack_from(data)
        start = _PAGE_SIZES.size + sum(sizes[:place])
        return data[start : start + sizes[place]]
