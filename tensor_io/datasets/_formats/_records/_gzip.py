"""Record shards inside gzip. Chunks are ranges of the compressed file; offsets are inflated."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from .....fs._access import Store
from .....fs._objects import Blob
from ...._errors import FormatError
from ..._shards import EMPTY_CHUNK, Chunk, Cursor, Damage, Recent, Sample, Shard, ShardIndex, append
from ._plain import Framing, RecordShard, Scan

MAX_INFLATED_CHUNK_BYTES = 2**30
_STEP_BYTES = 2**16  # of input at a time: bounds the output, and what an error takes with it
_GZIP = 16 + zlib.MAX_WBITS
_BROKEN = "broken"  # in place of a decompressor: nothing further can be read


class _Inflated(NamedTuple):
    data: bytes
    decompressor: Any  # None between members
    failure: str | None


class GzipRecordShard(RecordShard):
    def __init__(self, store: Store, blob: Blob, *, framing: Framing) -> None:
        super().__init__(store, blob, framing=framing, suffix=".gz")

    def entry_chunks(self) -> Sequence[int]:
        return (0,)

    def anchor(self, cursor: Cursor) -> None:
        return None

    def describe_offset(self, offset: int) -> str:
        return f"offset {offset} of the inflated data"

    def load(self, chunk: int, cursor: Cursor | None) -> tuple[Chunk, Cursor]:
        if cursor is None:
            cursor = Cursor(0, b"")
            for earlier in range(chunk):
                cursor = self.load(earlier, cursor)[1]
        if cursor.decoder is _BROKEN:
            self._note(chunk, cursor.offset, Scan([], 0, {}))
            return EMPTY_CHUNK, cursor
        inflated = self._inflate(chunk, cursor.decoder)
        data = append(cursor.carry or b"", inflated.data)
        is_last = chunk == self.chunk_count - 1
        scan = self._find_records(data, final=is_last and not inflated.failure)
        if inflated.failure:
            damage = scan.damage | {len(scan.stops): Damage(scan.rest, inflated.failure)}
            scan = Scan([*scan.stops, len(data)], len(data), damage)
        self._note(chunk, cursor.offset, scan)
        loaded, following = self._cut(data, scan, cursor)
        following.decoder = _BROKEN if inflated.failure else inflated.decompressor
        return loaded, following

    def _inflate(self, chunk: int, decompressor: Any) -> _Inflated:
        compressed = self.blob.read(*self.extent(chunk))
        decompressor = decompressor and decompressor.copy()  # random access returns to a cursor
        parts: list[bytes] = []
        size, failure = 0, None
        try:
            for start in range(0, len(compressed), _STEP_BYTES):
                step = compressed[start : start + _STEP_BYTES]
                # Zeros between members are padding.
                while step := step if decompressor else step.lstrip(b"\0"):
                    decompressor = decompressor or zlib.decompressobj(_GZIP)
                    parts.append(decompressor.decompress(step))
                    size += len(parts[-1])
                    step = decompressor.unused_data
                    decompressor = None if decompressor.eof else decompressor
                if size > MAX_INFLATED_CHUNK_BYTES:
                    raise FormatError(
                        f"{self.blob.url} inflates more than 256-fold, which is beyond the limit; "
                        "store it uncompressed"
                    )
        except zlib.error as cause:
            failure = f"the gzip stream is damaged ({cause}), and the rest of the shard is lost"
        if not failure and decompressor and chunk == self.chunk_count - 1:
            failure = "the gzip stream is cut short, and the rest of the shard is lost"
        return _Inflated(b"".join(parts), decompressor, failure)

    def read(self, chunk: int, ordinals: list[int], recent: Recent) -> list[Sample | Damage]:
        if (loaded := recent.get((self, chunk))) is not None:
            return loaded.take(ordinals)
        nearest, cursor = chunk, None
        while nearest and (cursor := recent.get((self, nearest, "cursor"))) is None:
            nearest -= 1
        for step in range(nearest, chunk + 1):
            loaded, cursor = self.load(step, cursor)
            cursor.carry = bytes(cursor.carry or b"")
            recent.put((self, step + 1, "cursor"), cursor, weight=len(cursor.carry) + _STEP_BYTES)
        assert loaded is not None
        start, stop = self.extent(chunk)
        recent.put((self, chunk), loaded, weight=stop - start)
        return loaded.take(ordinals)

    def export_index(self) -> ShardIndex:
        return Shard.export_index(self)
