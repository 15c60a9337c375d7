"""The format of every file in the cache folder.

    payload   starts at offset 0, so that it can be mapped
    pieces    u64 xxh3 of each PIECE_BYTES of the payload, so that a small read verifies little
    label     UTF-8 text that says what the payload is
    footer    u64 payload length, u32 label length, u64 xxh3 of the payload,
              u64 xxh3 of everything from the pieces up to this field

Integers are little-endian. The footer's checksums are seeded by the file's name, so a torn,
rotten or misplaced file is found out without any fsync.
"""

import mmap
import os
import struct
from typing import NamedTuple

from xxhash import xxh3_64, xxh3_64_digest, xxh3_64_intdigest

PIECE_BYTES = 2**16
MAX_LABEL_BYTES = 2**14
_RESEALED_BYTES = 2**18  # at once, so that the second hash finds them in the CPU's cache
_FIELDS = struct.Struct("<QIQ")
_FOOTER_BYTES = _FIELDS.size + 8

Bytes = bytes | bytearray | memoryview | mmap.mmap


class DamageError(OSError):
    """A file in the cache folder does not hold what was written."""


def file_size(payload_bytes: int, label: str) -> int:
    return payload_bytes + _table_size(payload_bytes) + len(_encode(label)) + _FOOTER_BYTES


def _table_size(payload_bytes: int) -> int:
    return 8 * -(-payload_bytes // PIECE_BYTES)


def _encode(label: str) -> bytes:
    return label.encode(errors="backslashreplace")[:MAX_LABEL_BYTES]


def piece_digests(data: Bytes) -> bytes:
    if 0 < len(data) <= PIECE_BYTES:
        return xxh3_64_digest(data)
    view, step = memoryview(data), PIECE_BYTES
    return b"".join([xxh3_64_digest(view[at : at + step]) for at in range(0, len(view), step)])


class EntryWriter:
    """Streams a payload to a descriptor. Every chunk but the last is a whole number of pieces."""

    def __init__(self, descriptor: int, name: str) -> None:
        self._descriptor, self._seed = descriptor, xxh3_64_intdigest(name.encode())
        self._checksum = xxh3_64(seed=self._seed)
        self._pieces: list[bytes] = []
        self.length = 0

    def write(self, chunk: Bytes) -> None:
        self._checksum.update(chunk)
        self._pieces.append(piece_digests(chunk))
        self._write_all(chunk)
        self.length += len(chunk)

    def finish(self, label: str) -> None:
        self._write_all(self._trailer(label))

    def write_whole(self, payload: Bytes, label: str) -> None:
        """A small payload and its trailer, in one call."""
        self._checksum.update(payload)
        self._pieces, self.length = [piece_digests(payload)], len(payload)
        self._write_all(b"".join([payload, self._trailer(label)]))

    def _trailer(self, label: str) -> bytes:
        text = _encode(label)
        fields = _FIELDS.pack(self.length, len(text), self._checksum.intdigest())
        trailer = b"".join([*self._pieces, text, fields])
        return trailer + xxh3_64_intdigest(trailer, self._seed).to_bytes(8, "little")

    def _write_all(self, data: Bytes) -> None:
        view = memoryview(data)
        while view:
            view = view[os.write(self._descriptor, view) :]


class Trailer(NamedTuple):
    length: int
    seed: int
    checksum: int | None  # of the whole payload
    pieces: bytes
    label: str
    offset: int = 0  # of the payload in its file: a whole file serves each block from its place

    def check(self, data: Bytes, start: int, stop: int) -> None:
        """Raise unless `data` is the payload from `start` to `stop`, which lie on piece edges."""
        if stop - start == self.length and self.checksum is not None:
            intact = xxh3_64_intdigest(data, self.seed) == self.checksum
        else:
            intact = piece_digests(data) == self.pieces[_table_size(start) : _table_size(stop)]
        if not intact:
            raise DamageError(f"bytes {start} to {stop} fail their checksum")

    def vouches_for(self, piece: int, payload: memoryview) -> bool:
        at = piece * PIECE_BYTES
        return self.pieces.startswith(xxh3_64_digest(payload[at : at + PIECE_BYTES]), 8 * piece)

    def widen(self, start: int, stop: int) -> tuple[int, int]:
        """The smallest range around this one that can be checked."""
        return start - start % PIECE_BYTES, min(stop + -stop % PIECE_BYTES, self.length)


def read_trailer(descriptor: int, name: str) -> Trailer:
    size = os.fstat(descriptor).st_size
    footer = os.pread(descriptor, _FOOTER_BYTES, max(0, size - _FOOTER_BYTES))
    if len(footer) < _FOOTER_BYTES:
        raise DamageError("it is cut short")
    length, label_bytes, checksum = _FIELDS.unpack_from(footer)
    table_bytes, seed = _table_size(length), xxh3_64_intdigest(name.encode())
    if label_bytes > MAX_LABEL_BYTES or length + table_bytes + label_bytes + _FOOTER_BYTES != size:
        raise DamageError("its length is wrong")
    trailer = os.pread(descriptor, size - length - 8, length)
    if xxh3_64_intdigest(trailer, seed) != int.from_bytes(footer[-8:], "little"):
        raise DamageError("its trailer fails its checksum")
    label = trailer[table_bytes : table_bytes + label_bytes].decode(errors="replace")
    return Trailer(length, seed, checksum, trailer[:table_bytes], label)


def reseal(descriptor: int, old_name: str, name: str, label: str) -> None:
    """Give a file the trailer for another name and label, once its payload has proved intact."""
    old, writer = read_trailer(descriptor, old_name), EntryWriter(descriptor, name)
    before = xxh3_64(seed=old.seed)
    for start in range(0, old.length, _RESEALED_BYTES):
        before.update(
            chunk := os.pread(descriptor, min(_RESEALED_BYTES, old.length - start), start)
        )
        writer._checksum.update(chunk)
    if before.intdigest() != old.checksum:
        raise DamageError("it fails its checksum")
    writer._pieces, writer.length = [old.pieces], os.lseek(descriptor, old.length, os.SEEK_SET)
    writer.finish(label)
    os.ftruncate(descriptor, file_size(old.length, label))


def read_payload(descriptor: int, trailer: Trailer, start: int, stop: int) -> bytes:
    """A verified copy. It is the copy that is checked, so later damage cannot slip in."""
    if stop - start == PIECE_BYTES and not start % PIECE_BYTES:  # the usual size of a stream's read
        data = os.pread(descriptor, PIECE_BYTES, trailer.offset + start)
        if trailer.pieces.startswith(xxh3_64_digest(data), start // PIECE_BYTES * 8):
            return data
    first, last = trailer.widen(start, stop)
    data = os.pread(descriptor, last - first, trailer.offset + first)
    trailer.check(data, first, last)
    return data[start - first : stop - first]


def read_payload_into(descriptor: int, trailer: Trailer, start: int, out: memoryview) -> None:
    """Like `read_payload`. Whole pieces go straight to `out`."""
    stop = start + len(out)
    first = min(start + -start % PIECE_BYTES, stop)
    last = stop if stop == trailer.length else max(stop - stop % PIECE_BYTES, first)
    for edge_start, edge_stop in ((start, first), (last, stop)):
        if edge_start < edge_stop:
            edge = read_payload(descriptor, trailer, edge_start, edge_stop)
            out[edge_start - start : edge_stop - start] = edge
    if first < last:
        with out[first - start : last - start] as middle:
            if os.preadv(descriptor, [middle], trailer.offset + first) != last - first:
                raise DamageError("it is cut short")
            trailer.check(middle, first, last)
