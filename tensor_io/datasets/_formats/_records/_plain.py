"""Shards that are a stream of records of varying size, such as tar, TFRecord and JSON Lines."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .....fs._access import Store
from .....fs._objects import Blob
from ...._errors import FormatError
from ...._validation import DamageError, require
from ..._shards import (
    CHUNK_BYTES,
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
    sizes_in,
)
from .._format import ShardOptions
from ._framing import Framing, Scan, scan_in_steps
from ._tables import CachedTables, pack_table, unpack_table

# For a format whose files have a header: gives one file's framing.
ReadHeader = Callable[[Blob, ShardOptions], Framing]


class RecordShard(Shard):
    """Its index is a summary, and for each chunk a table of its records' sizes."""

    is_scanned = True

    def __init__(
        self,
        store: Store,
        blob: Blob,
        options: ShardOptions,
        *,
        name: str,
        framing: Framing | ReadHeader,
    ) -> None:
        self._options, self._packing = options, options.packing
        suffix = f".{self._packing.suffixes[0]}" if self._packing else ""
        super().__init__(store, blob, layout=name + suffix)
        released = framing.released if isinstance(framing, Framing) else None
        self._has_two_framings = released is not None
        self._given_framing = released if released and options.as_released else framing
        self._find_start = framing.find_start if isinstance(framing, Framing) else None
        self._shared_tables: tuple[Blob, list[int]] | None = None
        # By chunk: the count, the start, the damage, and whether release 0.1.0 may differ.
        self._scanned: dict[int, tuple[int, int, list, bool]] = {}
        self._cached_tables: CachedTables | None = None
        self._known_framing: Framing | None = None

    def __getstate__(self) -> dict[str, Any]:  # another thread may be adding to what is left out
        return vars(self) | {"_scanned": {}, "_cached_tables": None, "_known_framing": None}

    @property
    def _framing(self) -> Framing:
        if isinstance(given := self._given_framing, Framing):
            return given
        if self._known_framing is None:
            try:
                self._known_framing = given(self.blob, self._options)
            except DamageError as cause:
                raise FormatError(f"{self.blob.url}: {cause}") from cause
        return self._known_framing

    @property
    def _tables(self) -> CachedTables:
        if self._cached_tables is None:
            self._cached_tables = CachedTables(self.store, self._key, self.chunk_count)
        return self._cached_tables

    def _key(self, part: object) -> str:
        is_revised = self._has_two_framings and not self._options.as_released
        return super()._key(f"revised-{part}" if is_revised else part)

    def is_unrevised(self, summary: Summary | None = None) -> bool:
        if not self._has_two_framings:
            return True
        return (summary or self.known_summary() or {}).get("unrevised") is True

    def entry_chunks(self) -> Sequence[int]:
        return range(self.chunk_count if self._find_start else 1)

    def anchor(self, cursor: Cursor) -> int | None:
        return None if self._find_start else cursor.offset

    def may_resume(self, chunk: int, offset: int) -> bool:
        if self._find_start or chunk >= self.chunk_count or offset > chunk * CHUNK_BYTES:
            return False
        return not (summary := self.known_summary()) or summary["starts"][chunk] == offset

    def _load(self, chunk: int, cursor: Cursor | None) -> tuple[Chunk, Cursor | None]:
        cursor = cursor or self._enter(chunk)
        data, scan = self._read_and_scan(chunk, cursor)
        loaded, following = self._cut(data, scan, cursor.offset)
        following.decoder = scan.overrun
        return loaded, following

    def _enter(self, chunk: int) -> Cursor:
        if chunk == 0:
            return Cursor(0)
        if self._find_start and not self.known_summary():
            return Cursor(self._find_start(self.blob, self.extent(chunk)[0]))
        return Cursor(self.summary()["starts"][chunk])

    def _read_and_scan(self, chunk: int, cursor: Cursor) -> tuple[Buffer, Scan]:
        base, left = cursor.offset, self.blob.size - self.extent(chunk)[1]
        if lost := (cursor.decoder and Damage(0, cursor.decoder)) or self._known_overrun(chunk):
            # The file ends within this record, which is therefore the last chunk's. Read no more.
            data, length = b"", self.blob.size - base
            scan = Scan([], 0, {}, lost.reason) if left else Scan([length], length, {0: lost})
        else:
            data = self._read_on(cursor, chunk)
            if recalled := self._recall_scan(chunk):
                return data, recalled
            scan = self._find_records(data, base, left)
        self._note(chunk, base, scan)
        self._tables.keep(chunk, pack_table(scan.stops))
        return data, scan

    def _known_overrun(self, chunk: int) -> Damage | None:
        summary = self.known_summary()
        if summary and summary["starts"][chunk] == summary["starts"][-1]:
            found = summary["damage"].get(str(self.chunk_count - 1))
            if found and summary["counts"][-1] == 1:
                return Damage(*found[0][1:])
        return None

    def _first_start(self, base: int) -> int:
        """Where the first record begins, in a buffer that begins at `base`."""
        return max(0, self._framing.header_bytes - base)

    def _find_records(self, data: Buffer, base: int, left: int) -> Scan:
        if (start := self._first_start(base)) > len(data):
            return Scan([], 0, {})
        try:
            return self._run_scan(data, start, left)
        except DamageError as cause:
            raise FormatError(f"{self.blob.url}: {cause}") from None

    def _run_scan(self, data: Buffer, start: int, left: int) -> Scan:
        framing = self._framing
        return scan_in_steps(framing, data, start, left) if start else framing.scan(data, left)

    def _cut(self, data: Buffer, scan: Scan, base: int) -> tuple[Chunk, Cursor]:
        following = Cursor(base + scan.rest, data[scan.rest :] if scan.rest else data)
        if not len(scan.stops):
            return EMPTY_CHUNK, following
        narrow = np.empty(len(scan.stops) + 1, np.min_scalar_type(int(scan.stops[-1])))
        narrow[0], narrow[1:] = min(self._first_start(base), scan.stops[0]), scan.stops
        view = memoryview(data) if isinstance(data, bytearray) else data  # whose slices copy
        if self._framing.decode_all:
            return self._framing.decode_all(view, narrow, scan.damage, base), following
        bounds, decode, damage = narrow.data, self._framing.decode, scan.damage
        assert decode

        def take(ordinals: list[int]) -> list[Sample | Damage]:
            found = [damage.get(at) or decode(view, bounds[at], bounds[at + 1]) for at in ordinals]
            return [each.moved(base) if type(each) is Damage else each for each in found]

        return Chunk(len(bounds) - 1, take), following

    def read_as_stored(
        self, chunk: int, ordinals: list[int], recent: Recent
    ) -> list[Sample | Damage]:
        if not (decode := self._framing.decode):
            return super().read_as_stored(chunk, ordinals, recent)
        base = self.summary()["starts"][chunk]
        if (scan := recent.get((self, chunk))) is None:
            scan = self._indexed_scan(chunk)
            recent.put((self, chunk), scan, weight=8 * len(scan.stops) + 1024)
        samples: list[Sample | Damage] = []
        for place in ordinals:
            start = int(scan.stops[place - 1]) if place else self._first_start(base)
            if damage := scan.damage.get(place):
                samples.append(damage.moved(base))
                continue
            record = self.blob.read(base + start, base + int(scan.stops[place]))
            sample = decode(record, 0, len(record))
            samples.append(sample.moved(base + start) if isinstance(sample, Damage) else sample)
        return samples

    def _note(self, chunk: int, base: int, scan: Scan) -> None:
        """Build the summary from the chunks that pass by, so that one epoch indexes the shard."""
        if self._summary is not None:
            return
        scanned = self._scanned
        damaged = [[at, each.offset, each.reason] for at, each in scan.damage.items()]
        scanned[chunk] = len(scan.stops), base, damaged, scan.is_revised or bool(damaged)
        if len(scanned) == self.chunk_count:
            notes = (scanned[at] for at in sorted(scanned))
            counts, starts, damage, revised = zip(*notes, strict=True)
            broken = {str(at): entries for at, entries in enumerate(damage) if entries}
            summary: Summary = {"counts": list(counts), "starts": list(starts), "damage": broken}
            if self._has_two_framings and not self._options.as_released:
                summary["unrevised"] = not any(revised)
            self.keep_summary(summary)
            self._scanned = {}

    def _summarize(self) -> Summary:
        cursor = None
        for chunk in range(self.chunk_count):
            cursor = self._load(chunk, cursor)[1]
        assert self._summary
        return self._summary

    def _recall_scan(self, chunk: int) -> Scan | None:
        if not (summary := self.known_summary()):
            return None
        if self._shared_tables:
            source, offsets = self._shared_tables
            table = source.read(offsets[chunk], offsets[chunk + 1])
        else:
            source, table = self.blob, self._tables.recall(chunk)
        if table is None:
            return None
        start, following = [*summary["starts"][chunk : chunk + 2], self.blob.size][:2]
        try:
            stops = unpack_table(
                table, count=summary["counts"][chunk], span_bytes=following - start
            )
        except DamageError as cause:
            if not self._shared_tables:
                return None
            raise FormatError(f"{source.url} is damaged ({cause}); build it again") from cause
        damage = {at: Damage(*what) for at, *what in summary["damage"].get(str(chunk), ())}
        return Scan(stops, following - start, damage)

    def _indexed_scan(self, chunk: int) -> Scan:
        base = self.summary()["starts"][chunk]
        return self._recall_scan(chunk) or self._read_and_scan(chunk, Cursor(base))[1]

    def export_index(self) -> ShardIndex:
        summary, chunks = self.summary(), range(self.chunk_count)
        return summary, [pack_table(self._indexed_scan(at).stops) for at in chunks]

    def adopt_index(self, summary: Summary, tables: Blob, offsets: list[int]) -> None:
        counts = self._checked_counts(summary)
        sizes_in(require(summary, "starts"), self.chunk_count, at_most=2**63, rising=True)
        chunks = {str(chunk): count for chunk, count in enumerate(counts)}
        for chunk, entries in require(summary, "damage", dict).items():
            _check_damage(entries, require(chunks, chunk))
        self._adopt_tables(summary, tables, offsets)
        self._summary = summary

    def _adopt_tables(self, summary: Summary, tables: Blob, offsets: list[int]) -> None:
        if any(start > chunk * CHUNK_BYTES for chunk, start in enumerate(summary["starts"])):
            raise DamageError("a chunk's first record starts after it")
        sizes_in(offsets, self.chunk_count + 1, at_most=tables.size, rising=True)
        self._shared_tables = tables, offsets


def _check_damage(entries: object, count: int) -> None:
    for entry in entries if isinstance(entries, list) else [None]:
        match entry:
            case [int(place), int(), str()] if 0 <= place < count:
                continue
        raise DamageError("a list of damaged records is malformed")
