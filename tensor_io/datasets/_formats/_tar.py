"""WebDataset: a tar archive in which neighbouring members that share a key are one sample.

`tarfile` is slow enough on each header to take most of the time spent on small samples, and
it cannot go on after a damaged one.
"""

import re
import struct
from zlib import adler32

from .._shards import Buffer, Damage, Sample
from ._records import MAX_RESYNC_BYTES, Framing, Scan, describe_foreign, record_format

BLOCK = 512
MAX_EXTENDED_HEADER_BYTES = 2**20
_REGULAR, _DIRECTORY, _GNU_NAME = frozenset(b"0\x007"), ord("5"), ord("L")
_PAX = frozenset(b"xX")
_EXTENSIONS = frozenset(b"xXgLK")
_unpack_header = struct.Struct("100s24x12s12x8sB188xB").unpack_from
_unpack_prefix = struct.Struct("257x6s82x155s").unpack_from
_find_override = re.compile(rb"path=|size=").search

Member = tuple[bytes, int, int, int, int]  # name, type, data's start, data's stop, next header


class _BadHeaderError(Exception):
    pass


def _parse_number(text: bytes, base: int) -> int:
    try:
        return int(text, base)
    except ValueError:
        raise _BadHeaderError from None


def _check_sum(data: Buffer, position: int, stated: bytes) -> None:
    # The checksum is a sum of bytes. So is the low half of Adler-32, modulo 65521, and far faster.
    total = (adler32(data[position : position + BLOCK]) & 0xFFFF) - (adler32(stated) & 0xFFFF)
    try:  # not _parse_number, since a call for each header would show
        stated_sum = int(stated.strip(b"\0 "), 8)
    except ValueError:
        raise _BadHeaderError from None
    if (total + 8 * 0x20 - stated_sum) % 65521:
        raise _BadHeaderError


def _parse_unusual_size(text: bytes) -> int:
    if text[0] == 0x80:
        return int.from_bytes(text[1:])
    return _parse_number(text.strip(b"\0 ") or b"0", 8)


def _parse_pax(body: bytes) -> dict[bytes, bytes]:
    """Each record is "LENGTH KEY=VALUE\\n", and the length counts all of it."""
    fields, position = {}, 0
    while position < len(body):
        if (space := body.find(b" ", position)) < 0:
            raise _BadHeaderError
        stop = position + _parse_number(body[position:space], 10)
        if not space < stop <= len(body) or body[stop - 1] != ord("\n"):
            raise _BadHeaderError
        key, _, value = body[space + 1 : stop - 1].partition(b"=")
        fields[key], position = value, stop
    return fields


def _read_member(data: Buffer, position: int, verify: bool = True) -> Member | None:
    """The member whose headers start here, or None if the buffer ends within them."""
    long_name = long_size = None
    while (start := position + BLOCK) <= len(data):
        name, digits, checksum, kind, has_prefix = _unpack_header(data, position)
        if verify:
            _check_sum(data, position, checksum)
        try:
            size = int(digits.rstrip(b"\0"), 8)
        except ValueError:
            size = _parse_unusual_size(digits)
        if size < 0:
            raise _BadHeaderError
        if kind not in _EXTENSIONS:
            name = long_name or name.partition(b"\0")[0]
            if has_prefix and not long_name:
                magic, prefix = _unpack_prefix(data, position)
                name = prefix.partition(b"\0")[0] + b"/" + name if magic == b"ustar\0" else name
            size = 0 if kind == _DIRECTORY else long_size or size
            return name, kind, start, start + size, start + (size + 511 & -BLOCK)
        if size > MAX_EXTENDED_HEADER_BYTES:
            raise _BadHeaderError
        position = start + (size + 511 & -BLOCK)
        if position > len(data):
            break
        if kind == _GNU_NAME:
            long_name = bytes(data[start : start + size]).partition(b"\0")[0]
        elif kind in _PAX and _find_override(data, start, start + size):
            fields = _parse_pax(bytes(data[start : start + size]))
            long_name = fields.get(b"path", long_name)
            long_size = abs(_parse_number(fields.get(b"size", b"0"), 10))
            if any(key.startswith(b"GNU.sparse") for key in fields):
                raise _BadHeaderError
    return None


def _key_of(name: bytes, kind: int) -> bytes | None:
    """The path up to its base name's first dot. Folders, hidden and dotless files have none."""
    base = name.rfind(b"/") + 1
    dot = name.find(b".", base)
    return name[:dot] if dot > base and kind != _DIRECTORY else None


def _find_member(data: bytes, start: int) -> tuple[int, Member] | None:
    magic = start + 257
    while (magic := data.find(b"ustar", magic)) >= 0:
        position, magic = magic - 257, magic + 1
        if position % BLOCK == 0:
            try:
                if member := _read_member(data, position):
                    return position, member
            except _BadHeaderError:
                continue
    return None


class _Grouper:
    """Gathers members into samples."""

    def __init__(self) -> None:
        self.stops: list[int] = []
        self.damage: dict[int, Damage] = {}
        self.key: bytes | None = None  # of the open sample
        self.fault: Damage | None = None  # of the open sample

    def close(self, position: int) -> None:
        if self.fault:
            self.damage[len(self.stops)] = self.fault
        if self.fault or self.key is not None:
            self.stops.append(position)
        self.key = self.fault = None

    def bridge(self, data: bytes, start: int, stop: int, following: bytes | None) -> None:
        """Pass over unreadable bytes, giving up each neighbour that may have a member in them."""
        gap = data[start:stop]
        fault = Damage(start, _explain(data, start, stop))
        before, after = (key is not None and key + b"." in gap for key in (self.key, following))
        if not (before or after):  # the name is damaged too, unless just an extended header is
            before = not (len(gap) == 2 * BLOCK and b"PaxHeader" in gap)
            after = stop < len(data) or self.key is None or not before
        if self.key is not None and self.key != following:
            self.fault = fault if before else self.fault
            # The gap stays with the open sample if there is one, since that may be scanned again.
            self.close(start if after else stop)
        if after:
            self.key, self.fault = following, fault


def _explain(data: bytes, start: int, stop: int) -> str:
    if start == 0 and stop == len(data) and data[257:262] != b"ustar":
        return describe_foreign(data, "webdataset")
    if data.count(0, start, stop) == stop - start:
        return "zeros stand where a tar header should (archives cannot be joined with cat)"
    return "a tar header is damaged"


def scan(data: Buffer, final: bool) -> Scan:
    samples, position = _Grouper(), 0
    while True:
        try:
            member = _read_member(data, position)
        except _BadHeaderError:
            data = bytes(data)
            found = _find_member(data, position + BLOCK)
            if not found and not final and len(data) - position < MAX_RESYNC_BYTES:
                break
            if not found and data.count(0, position) == len(data) - position:  # the end marker
                samples.close(position)
                return Scan(samples.stops, len(data), samples.damage)
            stop = found[0] if found else len(data)
            samples.bridge(data, position, stop, found and _key_of(*found[1][:2]))
            if not found:
                samples.close(stop)
                return Scan(samples.stops, stop, samples.damage)
            position, member = found
        if member is None:
            if final and data:
                reason = (
                    "the archive is cut short" if position else describe_foreign(data, "webdataset")
                )
                start = samples.stops[-1] if samples.stops else 0
                samples.fault = samples.fault or Damage(start, reason)
                samples.close(len(data))
            break
        key = _key_of(member[0], member[1])
        if key is not None and key != samples.key:
            samples.close(position)
            samples.key = key
        position = member[4]
    return Scan(samples.stops, samples.stops[-1] if samples.stops else 0, samples.damage)


def decode(data: Buffer, start: int, stop: int) -> Sample | Damage:
    sample: Sample = {}
    position = start
    while position < stop:
        try:
            member = _read_member(data, position, False)  # the scan checked the sums
        except _BadHeaderError:
            member = None
        if member is None or member[3] > stop:
            return Damage(position, "a tar header is damaged")
        name, kind, first, last, following = member
        if (key := _key_of(name, kind)) is not None:
            if not sample:
                sample["__key__"] = key.decode("utf-8", "surrogateescape")
            field = name[len(key) + 1 :].decode("utf-8", "surrogateescape").lower()
            if kind not in _REGULAR:
                return Damage(position, f"{name!r} is a link or special file; pack its contents")
            if field in sample:
                return Damage(position, f"{name!r} is in the archive twice")
            sample[field] = bytes(data[first:last])
        position = following
    return sample


WEBDATASET = record_format(Framing("webdataset", scan, decode), suffixes=("tar", "tgz"))
