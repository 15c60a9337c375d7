"""The members of a tar archive.

`tarfile` is slow enough on each header to take most of the time spent on small samples, and it
cannot go on after a damaged one. It is used only for the rare members: links and sparse files.
"""

import io
import re
import struct
import tarfile
from zlib import adler32

from ..._shards import FREE_EXPANSION_BYTES, Buffer

BLOCK = 512
MAX_EXTENDED_HEADER_BYTES = 2**20
REGULAR, DIRECTORY, _GNU_NAME = frozenset(b"0\x007"), ord("5"), ord("L")
LINKS, SPARSE = frozenset(b"12"), ord("S")
_PAX = frozenset(b"xX")
_EXTENSIONS = frozenset(b"xXgLK")
_unpack_header = struct.Struct("100s24x12s12x8sB188xB").unpack_from
_unpack_prefix = struct.Struct("257x6s82x155s").unpack_from
_find_override = re.compile(rb"path=|size=").search

Member = tuple[bytes, int, int, int, int]  # name, type, data's start, data's stop, next header


class BadHeaderError(Exception):
    pass


def _parse_number(text: bytes, base: int) -> int:
    try:
        return int(text, base)
    except ValueError:
        raise BadHeaderError from None


def _check_sum(data: Buffer, position: int, stated: bytes) -> None:
    # The checksum is a sum of bytes. So is the low half of Adler-32, modulo 65521, and far faster.
    total = (adler32(data[position : position + BLOCK]) & 0xFFFF) - (adler32(stated) & 0xFFFF)
    try:  # not _parse_number, since a call for each header would show
        stated_sum = int(stated.strip(b"\0 "), 8)
    except ValueError:
        raise BadHeaderError from None
    if (total + 8 * 0x20 - stated_sum) % 65521:
        raise BadHeaderError


def _parse_unusual_size(text: bytes) -> int:
    if text[0] == 0x80:
        return int.from_bytes(text[1:])
    return _parse_number(text.strip(b"\0 ") or b"0", 8)


def _parse_pax(body: bytes) -> dict[bytes, bytes]:
    """Each record is "LENGTH KEY=VALUE\\n", and the length counts all of it."""
    fields, position = {}, 0
    while position < len(body):
        if (space := body.find(b" ", position)) < 0:
            raise BadHeaderError
        stop = position + _parse_number(body[position:space], 10)
        if not space < stop <= len(body) or body[stop - 1] != ord("\n"):
            raise BadHeaderError
        key, _, value = body[space + 1 : stop - 1].partition(b"=")
        fields[key], position = value, stop
    return fields


def read_member(
    data: Buffer, position: int, verify: bool = True, as_released: bool = False
) -> Member | None:
    """The member whose headers start here, or None if the buffer ends within them."""
    long_name = long_size = None
    is_sparse = False
    while (start := position + BLOCK) <= len(data):
        name, digits, checksum, kind, has_prefix = _unpack_header(data, position)
        if verify:
            _check_sum(data, position, checksum)
        try:
            size = int(digits.rstrip(b"\0"), 8)
        except ValueError:
            size = _parse_unusual_size(digits)
        if size < 0:
            raise BadHeaderError
        if kind not in _EXTENSIONS:
            name = long_name or name.partition(b"\0")[0]
            if has_prefix and not long_name:
                magic, prefix = _unpack_prefix(data, position)
                name = prefix.partition(b"\0")[0] + b"/" + name if magic == b"ustar\0" else name
            size = 0 if kind == DIRECTORY else long_size or size
            if kind == SPARSE and data[position + 482] and not as_released:  # its map goes on
                while (start := start + BLOCK) <= len(data) and data[start - 8]:
                    pass
                if start > len(data):
                    break
            kind = SPARSE if is_sparse else kind
            return name, kind, start, start + size, start + (size + 511 & -BLOCK)
        if size > MAX_EXTENDED_HEADER_BYTES:
            raise BadHeaderError
        position = start + (size + 511 & -BLOCK)
        if position > len(data):
            break
        if kind == _GNU_NAME:
            long_name = bytes(data[start : start + size]).partition(b"\0")[0]
        elif kind in _PAX and _find_override(data, start, start + size):
            fields = _parse_pax(bytes(data[start : start + size]))
            long_name = fields.get(b"path", long_name)
            long_size = abs(_parse_number(fields.get(b"size", b"0"), 10))
            if is_sparse := any(key.startswith(b"GNU.sparse") for key in fields):
                if as_released:
                    raise BadHeaderError
                long_name = fields.get(b"GNU.sparse.name", long_name)
    return None


def open_member(member: Buffer) -> tuple[tarfile.TarFile, tarfile.TarInfo]:
    """An archive of one member, given its headers and data."""
    try:
        archive = tarfile.TarFile(fileobj=io.BytesIO(member), encoding="utf-8")
        if info := archive.next():
            return archive, info
    except (tarfile.TarError, IndexError, RecursionError, ValueError):
        pass
    raise BadHeaderError


def fill_holes(member: Buffer) -> bytes:
    """The contents of a sparse file."""
    archive, info = open_member(member)
    if not 0 <= info.size <= FREE_EXPANSION_BYTES:
        raise BadHeaderError
    try:
        if file := archive.extractfile(info):
            return file.read()
    except (tarfile.TarError, IndexError, KeyError, OverflowError, ValueError):
        pass
    raise BadHeaderError
