"""Members of a zip archive as sources, located without reading anything but the directory."""

import itertools
import struct
import zipfile
import zlib

from ..._errors import FormatError
from ..._validation import DamageError, TruncationError, raised_by_library
from .._layout import MAX_HEADER_BYTES, SHARED, Access, ByteSource, HeaderFile, Span, parsing

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_MAX_DEFLATE_RATIO = 1032  # the most that the deflate format can achieve
_INFLATE_BYTES = 2**20


def read_members(source: ByteSource) -> dict[str, ByteSource]:
    try:
        with zipfile.ZipFile(HeaderFile(source, budget=MAX_HEADER_BYTES)) as archive:
            listed = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, OverflowError, ValueError) as cause:
        if not raised_by_library(cause):
            raise
        if isinstance(cause.__context__, OSError):  # zipfile disguises the store's errors
            raise cause.__context__ from None
        if isinstance(cause, OverflowError | ValueError):
            raise DamageError(str(cause)) from cause
        raise TruncationError(
            f"the directory at its end is missing or damaged ({cause})"
        ) from cause
    listed.sort(key=lambda info: info.header_offset)
    stops = [*(info.header_offset for info in listed[1:]), source.size]
    members: dict[str, ByteSource] = {}
    for info, stop in zip(listed, stops, strict=False):
        if not 0 <= info.header_offset <= min(stop, source.size) - info.compress_size:
            raise DamageError(f"{info.filename!r} overlaps another member, or the end")
        if info.flag_bits & 1 or info.compress_type not in (0, zipfile.ZIP_DEFLATED):
            raise FormatError(
                f"{source.url} holds {info.filename!r} encrypted, or compressed by a method other "
                "than deflate; zip it again without either"
            )
        if info.file_size > info.compress_size * (_MAX_DEFLATE_RATIO if info.compress_type else 1):
            raise DamageError(f"{info.filename!r} claims more bytes than it can hold")
        if not info.filename.endswith("/"):
            stored = _Stored(source, info, stop)
            members[info.filename] = _Deflated(stored, info) if info.compress_type else stored
    return members


def read_whole(member: ByteSource) -> bytes:
    """A member that is part of the header, such as a pickle."""
    if member.size > MAX_HEADER_BYTES:
        raise DamageError(f"a header of {member.size:,} bytes is over {MAX_HEADER_BYTES:,}")
    data = member.read(0, member.size)
    if isinstance(member, _Stored) and member.crc not in (0, zlib.crc32(data)):  # 0: not computed
        raise DamageError(f"{member.name!r} fails its checksum")
    return data


class _Stored(ByteSource):
    """Its local header is read with its data, since reading them all would touch every block."""

    def __init__(self, archive: ByteSource, info: zipfile.ZipInfo, stop: int) -> None:
        self._archive, self._header_start, self._stop = archive, info.header_offset, stop
        self.url, self.block_size, self.size = archive.url, archive.block_size, info.compress_size
        self.name, self.crc = info.filename, info.CRC
        self._start: int | None = None

    def read(self, start: int, stop: int) -> bytes:
        return self._archive.read(*self._range(start, stop, SHARED))

    def map(self, start: int, stop: int, access: Access) -> memoryview:
        return self._archive.map(*self._range(start, stop, access), access)

    def _range(self, start: int, stop: int, access: Access) -> tuple[int, int]:
        if self._start is None:
            self._start = self._find_start(access)
        return self._start + min(start, self.size), self._start + min(stop, self.size)

    def _find_start(self, access: Access) -> int:
        header_stop = self._header_start + _LOCAL_HEADER.size
        header = bytes(self._archive.map(self._header_start, header_stop, access))
        with parsing(self.url, "zip archive"):
            if len(header) < _LOCAL_HEADER.size:
                raise TruncationError(f"the header of {self.name!r} is cut short")
            magic, *lengths = _LOCAL_HEADER.unpack(header)
            start = header_stop + sum(lengths)
            if magic != b"PK\x03\x04" or start + self.size > self._stop:
                raise DamageError(f"{self.name!r} is not where the directory puts it")
        return start

    def locate(self, start: int, stop: int) -> Span:
        # The data starts somewhere in the slack between its header and the next member.
        slack = min(self._stop - self._header_start - self.size, 256 + len(self.name))
        return self._archive.locate(
            self._header_start + start, self._header_start + slack + min(stop, self.size)
        )


class _Deflated(ByteSource):
    """Inflated from its start on every read, keeping only the range."""

    def __init__(self, stored: _Stored, info: zipfile.ZipInfo) -> None:
        self._stored = stored
        self.url, self.size = stored.url, info.file_size
        self.block_size = max(1, self.size)

    def read(self, start: int, stop: int) -> bytes:
        return bytes(self.map(start, stop, SHARED))

    def map(self, start: int, stop: int, access: Access) -> memoryview:
        with parsing(self.url, "zip archive"):
            try:
                return memoryview(self._inflate(start, min(stop, self.size)))
            except zlib.error as cause:
                raise DamageError(f"{self._stored.name!r} does not inflate ({cause})") from cause

    def locate(self, start: int, stop: int) -> Span:
        # Deflate never grows data by more than a few bytes in each of its blocks.
        return self._stored.locate(0, stop + stop // 100 + 2**10)

    def _inflate(self, start: int, stop: int) -> bytearray:
        inflater, kept, position, crc = zlib.decompressobj(-zlib.MAX_WBITS), bytearray(), 0, 0
        step = min(_INFLATE_BYTES, max(2**12, stop))
        offsets = itertools.count(0, step)
        while position < stop:
            if not (data := inflater.unconsumed_tail):
                offset = next(offsets)
                data = self._stored.read(offset, offset + step)
            chunk = inflater.decompress(data, min(_INFLATE_BYTES, stop - position))
            if not chunk and (inflater.eof or not data):
                raise TruncationError(
                    f"{self._stored.name!r} ends at byte {position:,} of {self.size:,}"
                )
            kept += chunk[max(0, start - position) :]
            position, crc = position + len(chunk), zlib.crc32(chunk, crc)
        if stop == self.size and crc != self._stored.crc:
            raise DamageError(f"{self._stored.name!r} fails its checksum")
        return kept
