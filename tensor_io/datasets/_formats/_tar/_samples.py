"""WebDataset: a tar archive in which neighbouring members that share a key are one sample."""

import posixpath
import re
from contextlib import suppress
from functools import partial

from .....fs._access import Store
from .....fs._objects import Blob
from ...._validation import DamageError
from ..._shards import FREE_EXPANSION_BYTES, Buffer, Damage, Sample, Shard
from .._format import DatasetFormat, ShardOptions
from .._records import MAX_RESYNC_BYTES, ONLY_ZEROS, Framing, Scan, describe_foreign, record_opener
from ._headers import (
    BLOCK,
    DIRECTORY,
    LINKS,
    REGULAR,
    SPARSE,
    BadHeaderError,
    Member,
    fill_holes,
    open_member,
    read_member,
)
from ._links import Link, LinkFollower

MAX_PADDING_BYTES = 2**20 + 2 * BLOCK  # after the last member; more zeros are a failed copy
_CUT_SHORT = "the archive is cut short"
_is_metadata = re.compile(rb"__[^/]*__($|/)").match  # names that WebDataset reserves


def _key_of(name: bytes, kind: int, keeps_metadata: bool) -> bytes | None:
    """The path up to its base name's first dot. Folders, hidden and dotless files have none."""
    base = name.rfind(b"/") + 1
    dot = name.find(b".", base)
    if dot <= base or kind == DIRECTORY:
        return None
    return None if name[0] == 0x5F and not keeps_metadata and _is_metadata(name) else name[:dot]


def _find_member(data: bytes, start: int, as_released: bool) -> tuple[int, Member] | None:
    magic = start + 257
    while (magic := data.find(b"ustar", magic)) >= 0:
        position, magic = magic - 257, magic + 1
        if position % BLOCK == 0:
            try:
                if member := read_member(data, position, True, as_released):
                    return position, member
            except BadHeaderError:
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
    if data.count(0, start, stop) == stop - start:
        return "zeros stand where a tar header should (a failed copy, or archives joined with cat)"
    if start == 0 and stop == len(data) and data[257:262] != b"ustar":
        return describe_foreign(data, "webdataset")
    return "a tar header is damaged"


def scan(data: Buffer, left: int, as_released: bool = False) -> Scan:
    """Release 0.1.0 took metadata for samples, sparse members for damage, and zeros for padding."""
    samples, position, filled_bytes, overrun = _Grouper(), 0, 0, None
    is_revised = False
    while True:
        try:
            member = read_member(data, position, True, as_released)
        except BadHeaderError:
            data = bytes(data)
            found = _find_member(data, position + BLOCK, as_released)
            if not found and left and len(data) - position < MAX_RESYNC_BYTES:
                break
            if not found and data.count(0, position) == len(data) - position:  # the end marker
                samples.close(position)
                if left and not as_released:
                    overrun = ONLY_ZEROS
                    break
                if len(data) - position > MAX_PADDING_BYTES and not as_released:
                    samples.fault = Damage(position, _explain(data, position, len(data)))
                    samples.close(len(data))
                return Scan(samples.stops, len(data), samples.damage, None, is_revised)
            stop = found[0] if found else len(data)
            samples.bridge(data, position, stop, found and _key_of(*found[1][:2], as_released))
            if not found:
                samples.close(stop)
                return Scan(samples.stops, stop, samples.damage)
            position, member = found
        if member is None:
            if not left and data:
                reason = _CUT_SHORT if position else describe_foreign(data, "webdataset")
                start = samples.stops[-1] if samples.stops else 0
                samples.fault = samples.fault or Damage(start, reason)
                samples.close(len(data))
            break
        key = _key_of(member[0], member[1], as_released)
        if member[1] == SPARSE or (key is None and _is_metadata(member[0])):
            is_revised = True
        if key is not None and key != samples.key:
            samples.close(position)
            samples.key = key
        if member[4] > len(data):
            if left and member[3] > len(data) + left:
                overrun = _CUT_SHORT
        elif member[1] == SPARSE:
            with suppress(BadHeaderError):  # decoding it says so
                filled_bytes += max(0, open_member(data[position : member[4]])[1].size)
            if filled_bytes > FREE_EXPANSION_BYTES:
                raise DamageError(
                    "its sparse members expand beyond 256 MiB, which is the limit; "
                    "pack them without --sparse"
                )
        position = member[4]
    rest = samples.stops[-1] if samples.stops else 0
    return Scan(samples.stops, rest, samples.damage, overrun, is_revised)


def decode(data: Buffer, start: int, stop: int, keeps_metadata: bool = False) -> Sample | Damage:
    sample: Sample = {}
    position, unfollowed = start, None
    try:
        while position < stop:
            member = read_member(data, position, False)  # the scan checked the sums
            if member is None or member[3] > stop:
                raise BadHeaderError
            name, kind, first, last, following = member
            if (key := _key_of(name, kind, keeps_metadata)) is not None:
                if not sample:
                    sample["__key__"] = key.decode("utf-8", "surrogateescape")
                field = name[len(key) + 1 :].decode("utf-8", "surrogateescape").lower()
                if field in sample:
                    return Damage(position, f"{name!r} is in the archive twice")
                if kind in REGULAR:
                    sample[field] = bytes(data[first:last])
                elif kind == SPARSE:
                    sample[field] = fill_holes(data[position:following])
                elif kind in LINKS:
                    sample[field] = _link(data[position:following])
                    reason = f"{name!r} is a link to no field of the archive; pack its contents"
                    unfollowed = unfollowed or Damage(position, reason, sample)
                else:
                    return Damage(position, f"{name!r} is a special file; pack its contents")
            position = following
    except BadHeaderError:
        return Damage(position, "a tar header is damaged")
    return unfollowed or sample or Damage(start, "it has no fields")


def _link(member: Buffer) -> Link:
    info = open_member(member)[1]
    folder = posixpath.dirname(info.name) if info.issym() else ""
    folder, base = posixpath.split(posixpath.join(folder, info.linkname))
    stem, _, field = base.partition(".")
    return Link(posixpath.normpath(posixpath.join(folder, stem)), field.lower())


def _recognizes(lead: bytes) -> bool:
    try:
        return read_member(lead, 0) is not None
    except BadHeaderError:
        return False


_RELEASED = Framing(partial(scan, as_released=True), partial(decode, keeps_metadata=True))
_open_records = record_opener("webdataset", Framing(scan, decode, released=_RELEASED))


def _open_shard(store: Store, blob: Blob, options: ShardOptions) -> Shard:
    shard = _open_records(store, blob, options)
    shard.amendments = (LinkFollower(shard),)
    return shard


WEBDATASET = DatasetFormat(
    "webdataset",
    suffixes=("tar", "tgz", "tzst"),
    open_shard=_open_shard,
    recognizes=_recognizes,
    takes_packing=True,
)
