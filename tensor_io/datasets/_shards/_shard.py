"""A shard as the rest of the package sees it: a row of chunks, each with some samples.

A chunk is a fixed range of the file's bytes, so chunks can be counted and ordered from the file's
size alone. A sample belongs to the chunk that completes it.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from ....cache._base import FileVersion
from ....fs._access import Store
from ....fs._objects import Blob
from ..._errors import FormatError
from ..._validation import DamageError, require
from ._limits import MAX_CHUNK_SAMPLES
from ._recent import Recent

# Part of the order's definition, and so of every saved state. It is not the cache's block size.
CHUNK_BYTES = 4 * 2**20
INDEX_VERSION = 1
# Which files and records are samples: as in release 0.1.0, or as today. States and indexes say.
RELEASED_NUMBERING, NUMBERING = 1, 2

Buffer = bytes | bytearray | memoryview
Span = tuple[Blob, int, int]  # with a start and a stop
Sample = dict[str, Any]
Summary = dict[str, Any]  # JSON-able; "counts" holds the number of samples in each chunk
ShardIndex = tuple[Summary, list[bytes]]


class Damage(NamedTuple):
    """Stands in for a record that cannot be read, so that the others keep their places."""

    offset: int
    reason: str
    partial: Sample | None = None  # for an amendment that can complete it

    def moved(self, distance: int) -> "Damage":
        return Damage(self.offset + distance, self.reason, self.partial)


Amendment = Callable[[list[Sample | Damage]], list[Sample | Damage]]


def damage_in(summary: Summary) -> list[Damage]:
    """The records whose framing the scan found broken."""
    return [
        Damage(summary["starts"][int(chunk)] + offset, reason)
        for chunk, entries in summary.get("damage", {}).items()
        for _, offset, reason in entries
    ]


class Chunk(NamedTuple):
    """A chunk in memory. `take` decodes the samples at the given places in it."""

    length: int
    take: Callable[[list[int]], list[Sample | Damage]]
    expanded_bytes: int = 0  # what it holds, if that is not simply the stored bytes
    sample_bytes: int = 0  # of a decoded sample, if samples overlap or share their values


EMPTY_CHUNK = Chunk(0, lambda ordinals: [])


@dataclass(slots=True)
class Cursor:
    """What one chunk leaves for the next. Loading that chunk uses the cursor up."""

    offset: int  # where the next sample starts
    carry: Buffer | None = None  # the bytes from there to the next chunk, if at hand
    decoder: Any = None


class Shard(ABC):
    """One file of a dataset. Safe across threads and forks, and picklable."""

    is_scanned: ClassVar[bool] = False  # counting its samples means reading all of it
    reads_blocks_once: bool = True  # loading a chunk needs no other chunk's bytes
    min_chunk_weight: int = 1
    needs_earlier_chunks: bool = False  # even with an index

    def __init__(
        self, store: Store, blob: Blob, *, layout: str, companion: Blob | None = None
    ) -> None:
        self.store, self.blob = store, blob
        self._companion = companion  # a second file, on which the samples' boundaries depend
        self._stamp: str | None = None
        self.layout = layout  # the format, with whatever options move the samples' boundaries
        self.fits_cache = False  # with the whole dataset; if so, chunks are mapped and not copied
        self.amendments: tuple[Amendment, ...] = ()  # for what a record alone does not tell
        self._summary: Summary | None = None

    @property
    def chunk_count(self) -> int:
        return max(1, -(-self.blob.size // CHUNK_BYTES))

    def extent(self, chunk: int) -> tuple[int, int]:
        return chunk * CHUNK_BYTES, min((chunk + 1) * CHUNK_BYTES, self.blob.size)

    def entry_chunks(self) -> Sequence[int]:
        """The chunks at which reading can begin without going through the earlier ones."""
        return range(self.chunk_count)

    def anchor(self, cursor: Cursor) -> int | None:
        """The offset that a saved state needs in order to rebuild `cursor`, if it needs one."""
        return None

    def may_resume(self, chunk: int, offset: int) -> bool:
        """Whether `anchor` could have given this offset for this chunk."""
        return False

    def is_unrevised(self, summary: Summary | None = None) -> bool:
        """Whether both numberings are known to agree on it, by this summary or else by its own."""
        return True

    def load(self, chunk: int, cursor: Cursor | None) -> tuple[Chunk, Cursor | None]:
        """Bring a chunk into memory. `cursor` comes from the chunk before, and only saves work."""
        loaded, following = self.load_as_stored(chunk, cursor)
        if self.amendments:
            length, take, *sizes = loaded
            loaded = Chunk(length, lambda ordinals: self._amend(take(ordinals)), *sizes)
        return loaded, following

    def read(self, chunk: int, ordinals: list[int], recent: Recent) -> list[Sample | Damage]:
        """Random access."""
        return self._amend(self.read_as_stored(chunk, ordinals, recent))

    def _amend(self, samples: list[Sample | Damage]) -> list[Sample | Damage]:
        for amend in self.amendments:
            samples = amend(samples)
        return samples

    def load_as_stored(self, chunk: int, cursor: Cursor | None) -> tuple[Chunk, Cursor | None]:
        loaded, following = self._load(chunk, cursor)
        if self._summary and (stated := self._summary["counts"][chunk]) != loaded.length:
            raise FormatError(
                f"{self.blob.url} has {loaded.length:,} samples where its index has {stated:,}; "
                "build the index again or, if you gave none, run `millpond cache clear`"
            )
        return loaded, following

    @abstractmethod
    def _load(self, chunk: int, cursor: Cursor | None) -> tuple[Chunk, Cursor | None]: ...

    def read_as_stored(
        self, chunk: int, ordinals: list[int], recent: Recent
    ) -> list[Sample | Damage]:
        """Formats that can read a sample without its chunk do so instead."""
        loaded = recent.get((self, chunk))
        if loaded is None:
            loaded, cursor = self.load_as_stored(chunk, recent.pop((self, chunk, "cursor")))
            start, stop = self.extent(chunk)
            recent.put((self, chunk), loaded, weight=stop - start)
            if cursor:
                recent.leave((self, chunk + 1, "cursor"), cursor, weight=CHUNK_BYTES // 16)
        return loaded.take(ordinals)

    def spans(self, chunk: int) -> list[Span]:
        """What `load` will read."""
        return [(self.blob, *self.extent(chunk))]

    def header_spans(self) -> list[Span]:
        """What `spans` and `load` have yet to read first. Most formats have no header."""
        return []

    def describe_offset(self, offset: int) -> str:
        return f"offset {offset}"

    def describe_sample(self, chunk: int, ordinal: int) -> str:
        if not (summary := self.known_summary() or {}) and chunk:
            return f"sample {ordinal} of those that end after byte {self.extent(chunk)[0]}"
        return f"sample {ordinal + sum(summary.get('counts', [])[:chunk])}"

    def known_summary(self) -> Summary | None:
        """The summary, if it can be had without reading the shard."""
        if self._summary is None and (text := self.store.recall(self._key("summary"))):
            self._summary = json.loads(text)
        return self._summary

    def summary(self) -> Summary:
        return self.known_summary() or self.keep_summary(self._summarize())

    @abstractmethod
    def _summarize(self) -> Summary: ...

    def keep_summary(self, summary: Summary) -> Summary:
        self._summary = summary
        self.store.remember(self._key("summary"), json.dumps(summary).encode())
        return summary

    def export_index(self) -> ShardIndex:
        """The summary and, for formats whose samples vary in size, a table for each chunk."""
        return self.summary(), []

    def adopt_index(self, summary: Summary, tables: Blob, offsets: list[int]) -> None:
        """Use what `export_index` gave. Table `i` lies between offsets `i` and `i + 1`.

        Raises DamageError if no shard of this size could have given it.
        """
        self._summary = {"counts": self._checked_counts(summary)}

    def _checked_counts(self, summary: Summary) -> list[int]:
        return sizes_in(require(summary, "counts"), self.chunk_count, at_most=MAX_CHUNK_SAMPLES)

    def _key(self, part: object) -> str:
        version = self.blob.version + self.stamp
        return f"dataset/{INDEX_VERSION}/{self.layout}/{part}/{version}/{self.blob.identity}"

    @property
    def stamp(self) -> str:
        """What an index depends on that the blob's version misses. Often it is empty.

        A local file may have been rewritten with its size and mtime kept, but not its ctime.
        """
        if self._stamp is None:
            blobs = [self.blob, *filter(None, [self._companion])]
            files = [FileVersion.at(blob.path) for blob in blobs if self.store.is_local]
            parts = [blob.version for blob in blobs[1:]] + [it and it.ctime_ns for it in files]
            self._stamp = "".join(f"+{part}" for part in parts)
        return self._stamp

    def _remembered(self, part: str, read: Callable[[], bytes]) -> bytes:
        """A header's bytes, kept apart so that its block need not stay in the cache."""
        if (data := self.store.recall(self._key(part))) is None:
            self.store.remember(self._key(part), data := read())
        return data

    def _read_on(self, cursor: Cursor, chunk: int) -> Buffer:
        """The bytes from the cursor to the end of the chunk."""
        start, stop = self.extent(chunk)
        if self.fits_cache and start - cursor.offset < CHUNK_BYTES:
            return self.blob.map(cursor.offset, stop)
        if cursor.carry is None:
            return self.blob.read(cursor.offset, stop)
        if not cursor.carry:
            return self.blob.read(max(start, cursor.offset), stop)
        return append(cursor.carry, self.blob.map(start, stop))


def numbering_in(fields: Mapping[str, Any]) -> int:
    """Of a state's description of its dataset, or of an index's entry."""
    found = fields.get("numbering", RELEASED_NUMBERING)
    if found not in (RELEASED_NUMBERING, NUMBERING):
        raise DamageError(f"its numbering is {found!r:.20}, which a later millpond may know")
    return int(found)


def sizes_in(value: Any, length: int, *, at_most: int, rising: bool = False) -> list[int]:
    """A list of counts or offsets from an index, once it is known to be one."""
    if type(value) is not list or len(value) != length or not set(map(type, value)) <= {int}:
        raise DamageError(f"a list of {length} numbers is malformed")
    if value and not 0 <= min(value) <= max(value) <= at_most:
        raise DamageError("a count or an offset is out of range")
    if rising and value != sorted(value):
        raise DamageError("its offsets are out of order")
    return value


def append(carry: Buffer, more: Buffer) -> Buffer:
    """Join two buffers, in linear time overall even if one sample spans many chunks."""
    if len(carry) < CHUNK_BYTES:
        return b"".join((carry, more))
    grown = carry if isinstance(carry, bytearray) else bytearray(carry)
    grown += more
    return grown
