"""WebDataset: a tar archive in which neighbouring members that share a key are one sample.

`tarfile` takes over ten times as long for each header, which would be most of the time spent on
small samples, and it cannot go on after a damaged one.
"""

from zlib import adler32

from .._shard import Damage, Sample
from ._records import MAX_RESYNC_BYTES, Buffer, Framing, Scan, describe_foreign

BLOCK = 512
MAX_EXTENDED_HEADER_BYTES = 2**20
_REGULAR, _DIRECTORY, _GNU_NAME = frozenset(b"0\x007"), ord("5"), ord("L")
_PAX = frozenset(b"xX")
_EXTENSIONS = frozenset(b"xXgLK")

Member = tuple[bytes, int, int, int, int]  # name, type, data's start, data's stop, next header


class _BadHeaderError(Exception):
    pass


def _read_size(header: Buffer) -> int:
    """The size that a header states, once its checksum is confirmed."""
    stated = header[148:156]
    # The checksum is a sum of bytes. So is the low half of Adler-32, modulo 65521, and far faster.
    total = (adler32(header) & 0xFFFF) - (adler32(stated) & 0xFFFF) + 8 * ord(" ")
    if (total - int(stated.strip(b"\0 "), 8)) % 65521:
        raise ValueError
    if header[124] == 0x80:
        return int.from_bytes(header[125:136])
    return abs(int(header[124:136].strip(b"\0 ") or b"0", 8))


def _parse_pax(body: Buffer) -> dict[bytes, bytes]:
    """Each record is "LENGTH KEY=VALUE\\n", and the length counts all of it."""
    fields, position = {}, 0
    while position < len(body):
        space = body.index(b" ", position)
        stop = position + int(body[position:space])
        if not space < stop <= len(body) or body[stop - 1] != ord("\n"):
            raise ValueError
        key, _, value = bytes(body[space + 1 : stop - 1]).partition(b"=")
        fields[key], position = value, stop
    return fields


def _read_member(data: Buffer, position: int) -> Member | None:
    """The member whose headers start here, or None if the buffer ends within them."""
    name = stated_size = None
    try:
        while position + BLOCK <= len(data):
            header = data[position : position + BLOCK]
            size, kind = _read_size(header), header[156]
            start = position + BLOCK
            if kind not in _EXTENSIONS:
                if name is None:
                    name = header[:100].partition(b"\0")[0]
                    if header[345] and header[257:263] == b"ustar\0":
                        name = header[345:500].partition(b"\0")[0] + b"/" + name
                stop = start + (0 if kind == _DIRECTORY else stated_size or size)
                return bytes(name), kind, start, stop, stop + -(stop - start) % BLOCK
            if size > MAX_EXTENDED_HEADER_BYTES:
                raise ValueError
            position = start + size + -size % BLOCK
            if position > len(data):
                break
            body = data[start : start + size]
            if kind == _GNU_NAME:
                name = body.partition(b"\0")[0]
            elif kind in _PAX and (b"path=" in body or b"size=" in body):
                fields = _parse_pax(body)
                name, stated_size = fields.get(b"path", name), abs(int(fields.get(b"size", 0)))
                if any(key.startswith(b"GNU.sparse") for key in fields):
                    raise ValueError
    except ValueError:
        raise _BadHeaderError from None
    return None


def _key_of(name: bytes, kind: int) -> bytes | None:
    """The path up to its base name's first dot. Folders, hidden and dotless files have none."""
    base = name.rfind(b"/") + 1
    dot = name.find(b".", base)
    return name[:dot] if dot > base and kind != _DIRECTORY else None


def _find_member(data: Buffer, start: int) -> tuple[int, Member] | None:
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

    def bridge(self, data: Buffer, start: int, stop: int, following: bytes | None) -> None:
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


def _explain(data: Buffer, start: int, stop: int) -> str:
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


def decode(data: bytes, start: int, stop: int) -> Sample | Damage:
    sample: Sample = {}
    position = start
    while position < stop:
        try:
            member = _read_member(data, position)
        except _BadHeaderError:
            member = None
        if member is None or member[3] > stop:
            return Damage(position, "a tar header is damaged")
        name, kind, first, last, following = member
        if (key := _key_of(name, kind)) is not None:
            if not sample:
                sample["__key__"] = key.decode(errors="surrogateescape")
            field = name[len(key) + 1 :].decode(errors="surrogateescape").lower()
            if kind not in _REGULAR:
                return Damage(position, f"{name!r} is a link or special file; pack its contents")
            if field in sample:
                return Damage(position, f"{name!r} is in the archive twice")
            sample[field] = data[first:last]
        position = following
    return sample


FRAMING = Framing("webdataset", scan, decode)
