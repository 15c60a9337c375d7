"""Compressed record shards. Chunks are ranges of the stored file; offsets are in unpacked data."""

from collections.abc import Sequence

from .....fs._objects import Blob
from ...._validation import DamageError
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
    expansion_limit,
    too_expanded,
)
from .._packing import Unpacker
from ._framing import Scan, scan_in_steps
from ._plain import RecordShard

_BROKEN = "broken"  # in place of an unpacker: nothing further can be read
_CURSOR_BYTES = 2**16
_CHUNKS_KEPT_IN_PASSING = 16  # a window holds no more of one shard


class PackedRecordShard(RecordShard):
    needs_earlier_chunks = True

    def entry_chunks(self) -> Sequence[int]:
        return (0,)

    def anchor(self, cursor: Cursor) -> None:
        return None

    def may_resume(self, chunk: int, offset: int) -> bool:
        return False

    def describe_offset(self, offset: int) -> str:
        return f"offset {offset} of the inflated data"

    def _load(self, chunk: int, cursor: Cursor | None) -> tuple[Chunk, Cursor]:
        assert self._packing
        if cursor is None:
            cursor = Cursor(0, b"", Unpacker(self._packing))
            for earlier in range(chunk):
                cursor = self._load(earlier, cursor)[1]
        if cursor.decoder is _BROKEN:
            self._note(chunk, cursor.offset, Scan([], 0, {}))
            return EMPTY_CHUNK, cursor
        data, failure = self._unpack(chunk, cursor)
        stored_after = self.blob.size - self.extent(chunk)[1]
        is_last = not stored_after
        if is_last and not failure and cursor.decoder.is_mid_member:
            failure = f"the {self._packing.name} stream is cut short"
        left = 0 if is_last and not failure else 2 * expansion_limit(stored_after)
        scan = self._find_records(data, cursor.offset, left)
        if failure := failure or scan.overrun:
            lost = Damage(scan.rest, f"{failure}, and the rest of the shard is lost")
            scan = Scan([*scan.stops, len(data)], len(data), scan.damage | {len(scan.stops): lost})
        self._note(chunk, cursor.offset, scan)
        loaded, following = self._cut(data, scan, cursor.offset)
        following.decoder = _BROKEN if failure else cursor.decoder
        held = max(loaded.expanded_bytes, loaded.length and scan.rest)
        return loaded._replace(expanded_bytes=held), following

    def _unpack(self, chunk: int, cursor: Cursor) -> tuple[bytearray, str | None]:
        """The cursor's bytes and the chunk's, and why there are no more if the stream is broken."""
        packed, carry = self.blob.read(*self.extent(chunk)), cursor.carry or b""
        data = carry if isinstance(carry, bytearray) else bytearray(carry)
        before, unpacker = len(data), cursor.decoder
        try:
            for piece in unpacker.feed(packed):
                data += piece
                if len(data) - before > expansion_limit(unpacker.used_bytes):
                    raise too_expanded(self.blob.url)
        except DamageError as cause:
            return data, str(cause)
        return data, None

    def _run_scan(self, data: Buffer, start: int, left: int) -> Scan:
        return scan_in_steps(self._framing, data, start, left)

    def read_as_stored(
        self, chunk: int, ordinals: list[int], recent: Recent
    ) -> list[Sample | Damage]:
        if (loaded := recent.get((self, chunk))) is not None:
            return loaded.take(ordinals)
        nearest, cursor = chunk, None
        while nearest and (cursor := recent.pop((self, nearest, "cursor"))) is None:
            nearest -= 1
        for step in range(nearest, chunk + 1):
            if cursor and (twin := _copy(cursor)):
                self._leave(step, twin, recent)
            loaded, cursor = self.load_as_stored(step, cursor)
            if chunk - step < _CHUNKS_KEPT_IN_PASSING:
                recent.put((self, step), loaded, weight=len(range(*self.extent(step))))
        assert loaded is not None and cursor
        if chunk + 1 < self.chunk_count:
            self._leave(chunk + 1, cursor, recent)
        return loaded.take(ordinals)

    def _leave(self, chunk: int, cursor: Cursor, recent: Recent) -> None:
        weight = len(cursor.carry or b"") + _CURSOR_BYTES
        recent.leave((self, chunk, "cursor"), cursor, weight=weight)

    def export_index(self) -> ShardIndex:
        return Shard.export_index(self)

    def _adopt_tables(self, summary: Summary, tables: Blob, offsets: list[int]) -> None:
        pass


def _copy(cursor: Cursor) -> Cursor | None:
    twin = cursor.decoder if cursor.decoder is _BROKEN else cursor.decoder.copy()
    return twin and Cursor(cursor.offset, bytes(cursor.carry or b""), twin)
