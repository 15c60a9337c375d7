"""Shards that are a stream of records of varying size: tar, TFRecord and JSON Lines."""

import struct
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .....fs._access import Store
from .....fs._objects import Blob
from ...._errors import FormatError
from ..._shards import (
    EMPTY_CHUNK,
    Buffer,
    Chunk,
    Cursor,
    Damage,
    Recent,
    Sample,
    Shard,
    ShardIndex,
    Summary,
)

# After broken framing, how far to look for a sound record before reporting the stretch so far.
MAX_RESYNC_BYTES = 64 * 2**20
_PAGE_CHUNKS = 16
_PAGE_SIZES = struct.Struct(f"<{_PAGE_CHUNKS}I")


class Scan(NamedTuple):
    """The complete records in a buffer. They follow one another from its first byte."""

    stops: Sequence[int] | np.ndarray
    rest: int  # where the bytes that the next chunk needs begin
    damage: dict[int, Damage]  # by the record's place in `stops`


class Framing(NamedTuple):
    """A record format. It sees bytes only, and its offsets count from the start of the buffer."""

    name: str
    scan: Callable[[Buffer, bool], Scan]  # (data, whether the file ends there)
    decode: Callable[[Buffer, int, int], Sample | Damage]  # (data, start, stop)
    # The last record boundary at or before an offset, where that needs no scan from the start.
    find_start: Callable[[Blob, int], int] | None = None


def describe_foreign(data: Buffer, expected: str) -> str:
    """Why a file whose very first record is unreadable may be so."""
    if data[:2] == b"\x1f\x8b":
        return f'the file is gzip-compressed; name it .gz or pass format="{expected}.gz"'
    return f"the file does not begin like {expected} data (it starts with {bytes(data[:24])!r})"


class RecordShard(Shard):
    """Its index is a summary, and for each chunk a table of its records' sizes."""

    is_scanned = True

    def __init__(self, store: Store, blob: Blob, *, framing: Framing, suffix: str = "") -> None:
        super().__init__(store, blob, layout=framing.name + suffix)
        self._framing = framing
        self._scanned: dict[int, tuple[int, int, list]] = {}  # count, start and damage by chunk
        self._open_pages: dict[int, dict[int, bytes]] = {}  # tables by page and chunk
        self._shared_tables: tuple[Blob, list[int]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_scanned": {}, "_open_pages": {}}  # another thread may be adding

    def entry_chunks(self) -> Sequence[int]:
        return range(self.chunk_count if self._framing.find_start else 1)

    def anchor(self, cursor: Cursor) -> int | None:
        return None if self._framing.find_start else cursor.offset

    def load(self, chunk: int, cursor: Cursor | None) -> tuple[Chunk, Cursor | None]:
        cursor = cursor or self._enter(chunk)
        data = self._read_on(cursor, chunk)
        scan = self._recall_scan(chunk) or self._scan(chunk, cursor.offset, data)
        return self._cut(data, scan, cursor)

    def _enter(self, chunk: int) -> Cursor:
        if chunk == 0:
            return Cursor(0)
        if self._framing.find_start and not self.known_summary():
            return Cursor(self._framing.find_start(self.blob, self.extent(chunk)[0]))
        return Cursor(self.summary()["starts"][chunk])

    def _cut(self, data: Buffer, scan: Scan, cursor: Cursor) -> tuple[Chunk, Cursor]:
        base = cursor.offset
        following = Cursor(base + scan.rest, data[scan.rest :] if scan.rest else data)
        if not len(scan.stops):
            return EMPTY_CHUNK, following
        narrow = np.concatenate(([0], scan.stops)).astype(np.min_scalar_type(len(data)))
        bounds, decode, damage = narrow.data, self._framing.decode, scan.damage

        def take(ordinals: list[int]) -> list[Sample | Damage]:
            found = [damage.get(at) or decode(data, bounds[at], bounds[at + 1]) for at in ordinals]
            return [_shift(each, base) if type(each) is Damage else each for each in found]

        return Chunk(len(bounds) - 1, take), following

    def read(self, chunk: int, ordinals: list[int], recent: Recent) -> list[Sample | Damage]:
        base = self.summary()["starts"][chunk]
        if (scan := recent.get((self, chunk))) is None:
            scan = self._indexed_scan(chunk)
            recent.put((self, chunk), scan, weight=8 * len(scan.stops) + 1024)
        samples: list[Sample | Damage] = []
        for place in ordinals:
            start = int(scan.stops[place - 1]) if place else 0
            if damage := scan.damage.get(place):
                samples.append(_shift(damage, base))
                continue
            record = self.blob.read(base + start, base + int(scan.stops[place]))
            sample = self._framing.decode(record, 0, len(record))
            samples.append(_shift(sample, base + start) if isinstance(sample, Damage) else sample)
        return samples

    def _scan(self, chunk: int, base: int, data: Buffer) -> Scan:
        scan = self._find_records(data, final=chunk == self.chunk_count - 1)
        self._note(chunk, base, scan)
        self._keep_table(chunk, _pack_table(scan))
        return scan

    def _find_records(self, data: Buffer, *, final: bool) -> Scan:
        try:
            return self._framing.scan(data, final)
        except FormatError as cause:
            raise FormatError(f"{self.blob.url}: {cause}") from None

    def _keep_table(self, chunk: int, table: bytes) -> None:
        """Tables are cached a page at a time, since each write waits its turn with the blocks."""
        page = chunk // _PAGE_CHUNKS
        members = range(self.chunk_count)[page * _PAGE_CHUNKS :][:_PAGE_CHUNKS]
        tables = self._open_pages.setdefault(page, {})
        tables[chunk] = table
        if len(tables) == len(members):
            parts = [tables[member] for member in members]
            sizes = [len(part) for part in parts] + [0] * (_PAGE_CHUNKS - len(parts))
            self.store.remember(self._key(page), b"".join([_PAGE_SIZES.pack(*sizes), *parts]))
            self._open_pages.pop(page, None)

    def _recall_table(self, chunk: int) -> bytes | None:
        page, place = divmod(chunk, _PAGE_CHUNKS)
        if (data := self.store.recall(self._key(page))) is None:
            return self._open_pages.get(page, {}).get(chunk)
        sizes = _PAGE_SIZES.unpack_from(data)
        start = _PAGE_SIZES.size + sum(sizes[:place])
        return data[start : start + sizes[place]]

    def _note(self, chunk: int, base: int, scan: Scan) -> None:
        """Build the summary from the chunks that pass by, so that one epoch indexes the shard."""
        if self._summary is not None:
            return
        scanned = self._scanned
        scanned[chunk] = len(scan.stops), base, [[at, *what] for at, what in scan.damage.items()]
        if len(scanned) == self.chunk_count:
            counts, starts, damage = zip(*(scanned[at] for at in sorted(scanned)), strict=True)
            broken = {str(at): entries for at, entries in enumerate(damage) if entries}
            self.keep_summary({"counts": list(counts), "starts": list(starts), "damage": broken})
            self._scanned = {}

    def _summarize(self) -> Summary:
        cursor = None
        for chunk in range(self.chunk_count):
            cursor = self.load(chunk, cursor)[1]
        assert self._summary
        return self._summary

    def _recall_scan(self, chunk: int) -> Scan | None:
        if not (summary := self.known_summary()):
            return None
        if self._shared_tables:
            source, offsets = self._shared_tables
            table = source.read(offsets[chunk], offsets[chunk + 1])
        else:
            source, table = self.blob, self._recall_table(chunk)
        if table is None:
            return None
        try:
            stops = np.frombuffer(zlib.decompress(table), "<i8").cumsum()
        except zlib.error as cause:
            raise FormatError(f"{source.url} is damaged ({cause}); build it again") from cause
        starts = [*summary["starts"][chunk : chunk + 2], self.blob.size]
        damage = {at: Damage(*what) for at, *what in summary["damage"].get(str(chunk), ())}
        return Scan(stops, starts[1] - starts[0], damage)

    def _indexed_scan(self, chunk: int) -> Scan:
        base = self.summary()["starts"][chunk]
        return self._recall_scan(chunk) or self._scan(
            chunk, base, self._read_on(Cursor(base), chunk)
        )

    def export_index(self) -> ShardIndex:
        summary = self.summary()
        return summary, [_pack_table(self._indexed_scan(at)) for at in range(self.chunk_count)]

    def adopt_index(self, summary: Summary, tables: Blob, offsets: list[int]) -> None:
        self._summary, self._shared_tables = summary, (tables, offsets)


def _pack_table(scan: Scan) -> bytes:
    return zlib.compress(np.diff(scan.stops, prepend=0).astype("<i8").tobytes(), 1)


def _shift(damage: Damage, base: int) -> Damage:
    return Damage(base + damage.offset, damage.reason)
