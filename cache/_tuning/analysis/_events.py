"""Reads a trace file into columns, in order of time. What is torn is left out and counted."""

import json
import os
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ..._settings import MAX_BLOCK_SIZE, CacheConfig
from .. import _trace_format as form
from .._recorder import REPLAYED_SETTINGS, save_traces

MAX_EVENTS, MAX_NOTES = 2**25, 2**21  # beyond which the rest of a trace is left unread
_MAX_SEGMENT_BYTES = 2**26
_MAX_OBJECT_BYTES = 2**50
_MAX_SECONDS = 2.0**33
_MARK = form.HEADER.pack(form.MAGIC, form.FORMAT_VERSION, 0, 0)[: len(form.MAGIC) + 2]
EVENT = np.dtype(
    [("start", "<u8"), ("count", "<u4"), ("extra", "<f4"), ("tag", "<u4"), ("seconds", "<f4")]
)
BURST = np.dtype([("event", EVENT), ("starts", "<u8", form.BURST_READS)])
_UNUSED = 2**64 - 1
_ITEMS = {form.EVENT_SEGMENT: EVENT, form.BURST_SEGMENT: BURST}
_NOTE_KINDS = {"object": form.READ, "loop": form.LOOP, "topic": form.QUESTION}
_SUBJECT_OF_EVENT = np.array([-1, *[form.READ] * 4, form.LOOP, form.QUESTION, form.READ])


class TracedObject(NamedTuple):
    url: str
    size: int
    block_size: int | None  # where a prefix table fixes it


class TracedLoop(NamedTuple):
    objects: list[int]
    ahead_bytes: list[float]  # ascending
    window_bytes: list[float]  # for each of those


class Events(NamedTuple):
    """Reads, mappings, releases, prefetches and loops."""

    kind: np.ndarray
    subject: np.ndarray  # an object's number, or a loop's
    process: np.ndarray
    start: np.ndarray
    length: np.ndarray
    # Float32. For a mapping that begins inside the one before it, where its new bytes begin.
    run_start: np.ndarray
    is_sparse: np.ndarray  # whether it may fetch pages


class Questions(NamedTuple):
    topic: np.ndarray
    time: np.ndarray
    version: np.ndarray
    seconds: np.ndarray  # 0 unless the store was asked


class Fetches(NamedTuple):
    size: np.ndarray
    ended: np.ndarray
    latency: np.ndarray
    seconds: np.ndarray


class Copies(NamedTuple):
    """Local copies. Their files' own bytes are counted by the reads that made them."""

    overhead_bytes: int = 0  # of all
    held_bytes: int = 0  # the most that one process held at once


@dataclass
class Trace:
    objects: list[TracedObject]
    loops: list[TracedLoop]
    events: Events
    questions: Questions
    fetches: Fetches
    settings: dict[str, Any]  # those that most processes had
    processes: int
    seconds: float
    damaged: int  # segments and events
    share_read: float  # of the file
    copies: Copies = field(default_factory=Copies)


class _Segment(NamedTuple):
    offset: int
    item: np.dtype
    items: int

    @property
    def room(self) -> int:
        return self.items * (form.BURST_READS if self.item is BURST else 1)


@dataclass
class _Notes:
    objects: list[TracedObject] = field(default_factory=list)
    loops: list[TracedLoop] = field(default_factory=list)
    numbers: dict[str, int] = field(default_factory=dict)  # by kind and key
    # For each note, in the file's order: where it is, and the kind and number of its subject.
    offsets: "array[int]" = field(default_factory=lambda: array("q"))
    kinds: "array[int]" = field(default_factory=lambda: array("q"))
    subjects: "array[int]" = field(default_factory=lambda: array("q"))
    sparse: "array[int]" = field(default_factory=lambda: array("b"))
    unsized: list[int] = field(default_factory=list)
    settings: Counter[tuple[tuple[str, Any], ...]] = field(default_factory=Counter)
    copies: dict[str, Copies] = field(default_factory=dict)
    topics: int = 0

    def add(self, offset: int, text: bytes, *, shift: int) -> None:
        kind, *fields = json.loads(text)
        if kind == "settings":
            config = CacheConfig(**{name: fields[0][name] for name in REPLAYED_SETTINGS})
            self.settings[tuple((name, getattr(config, name)) for name in REPLAYED_SETTINGS)] += 1
            return
        if kind == "copy":
            self._add_copy(*fields)
            return
        note_kind = _NOTE_KINDS[kind]
        if kind == "loop":
            number = self._add_loop(*fields, shift=shift)
        elif (number := self.numbers.get(key := kind[0] + fields[0])) is None:
            number = self._add_object(*fields[1:4]) if kind == "object" else self.topics
            self.topics += kind == "topic"
            self.numbers[key] = number
        self.offsets.append(offset & ~form.KIND_MASK)
        self.kinds.append(note_kind)
        self.subjects.append(number)
        self.sparse.append(fields[4:] == [True])

    def _add_object(self, url: str, size: int | None, block_size: int | None) -> int:
        most = _MAX_OBJECT_BYTES if size is None else int(size)
        block_size = None if block_size is None else int(block_size)
        if not 0 <= most <= _MAX_OBJECT_BYTES or not 0 <= (block_size or 0) <= MAX_BLOCK_SIZE:
            raise ValueError
        if size is None:
            self.unsized.append(len(self.objects))
        self.objects.append(TracedObject(str(url), most, block_size))
        return len(self.objects) - 1

    def _add_copy(self, key: str, overhead: int, held: int) -> None:
        if not (0 <= overhead <= _MAX_OBJECT_BYTES and 0 <= held <= _MAX_OBJECT_BYTES):
            raise ValueError
        self.copies[key] = Copies(int(overhead), max(int(held), self.copies.get(key, Copies())[1]))

    def _add_loop(self, offsets: list[int], windows: list[list[int]], *, shift: int) -> int:
        places = [bisect_left(self.offsets, offset + shift) for offset in offsets]
        ahead, window = np.array(windows, np.uint64).T.astype(float).tolist()
        objects = [self.subjects[at] for at in places if self.kinds[at] == form.READ]
        self.loops.append(TracedLoop(list(dict.fromkeys(objects)), ahead, window))
        return len(self.loops) - 1


def read_trace(path: str | os.PathLike[str]) -> Trace:
    save_traces()
    try:
        file = open(path, "rb")  # noqa: SIM115
    except FileNotFoundError:
        raise FileNotFoundError(
            f"the trace {path} does not exist; run your program with MILLPOND_TRACE={path} first"
        ) from None
    with file:
        _check_format(file.read(len(_MARK)), path)
        size = os.fstat(file.fileno()).st_size
        notes, segments, damaged, read_to = _index(file, size)
        notes.numbers.clear()
        trace = _gather(file, notes, segments)
    trace.damaged, trace.share_read = trace.damaged + damaged, read_to / size
    if not np.isin(trace.events.kind, (form.READ, form.MAP)).any():
        raise ValueError(_no_reads(path))
    _mark_overlaps(trace.events)
    if notes.unsized:
        _end_at_last_read(trace, notes.unsized)
    return trace


def _end_at_last_read(trace: Trace, unsized: list[int]) -> None:
    events, ends = trace.events, np.zeros(len(trace.objects), np.int64)
    is_range = events.kind != form.LOOP
    np.maximum.at(ends, events.subject[is_range], (events.start + events.length)[is_range])
    for at in unsized:
        trace.objects[at] = trace.objects[at]._replace(size=int(ends[at]))


def _mark_overlaps(events: Events) -> None:
    maps = np.flatnonzero(events.kind == form.MAP)
    maps = maps[np.lexsort((events.subject[maps], events.process[maps]))]
    earlier, later = maps[:-1], maps[1:]
    start, edge = events.start[later], events.start[earlier] + events.length[earlier]
    overlaps = (events.start[earlier] < start) & (start < edge)
    for column in (events.subject, events.process):
        overlaps &= column[earlier] == column[later]
    events.run_start[later[overlaps]] = edge[overlaps]


def _no_reads(path: object) -> str:
    return (
        f"the trace {path} holds no reads; trace a program that reads through the cache "
        "(local paths go past it unless they start with millpond::)"
    )


def _check_format(start: bytes, path: object) -> None:
    if not start:
        raise ValueError(_no_reads(path))
    if not start.startswith(form.MAGIC) or len(start) < len(_MARK):
        raise ValueError(f"{path} is not a millpond trace; record one with MILLPOND_TRACE=FILE")
    if start != _MARK:
        raise ValueError(
            f"{path} is in trace format {int.from_bytes(start[-2:], 'little')}, and this millpond "
            f"reads format {form.FORMAT_VERSION}; record it again, or upgrade millpond"
        )


def _segments(file: BinaryIO, size: int) -> Iterator[tuple[int, int, bytes, bool]]:
    """Each segment's offset, kind and body, and whether it is whole. Kind 0 is rubble."""
    offset = 0
    while offset < size:
        file.seek(offset)
        header = file.read(form.HEADER.size).ljust(form.HEADER.size, b"\0")
        _, _, kind, length = form.HEADER.unpack(header)
        if not header.startswith(_MARK) or not form.HEADER.size <= length <= _MAX_SEGMENT_BYTES:
            file.seek(offset + 1)
            found = file.read(2**20 + len(_MARK)).find(_MARK)
            yield offset, 0, b"", False
            offset += 1 + (found if found >= 0 else 2**20)
            continue
        body = file.read(length - form.HEADER.size)
        if (cut := body.find(_MARK)) >= 0:  # a short write, with the next segment right behind it
            body = body[:cut]
        yield offset, kind, body, form.HEADER.size + len(body) == length
        offset += form.HEADER.size + len(body)


def _index(file: BinaryIO, size: int) -> tuple[_Notes, list[_Segment], int, int]:
    """The notes, the segments of events, how many segments are damaged, and where it stopped."""
    notes, segments, damaged, shift, room = _Notes(), list[_Segment](), 0, 0, 0
    for offset, kind, body, is_whole in _segments(file, size):
        if room >= MAX_EVENTS or len(notes.offsets) >= MAX_NOTES:
            return notes, segments, damaged, offset
        if (item := _ITEMS.get(kind)) is not None and len(body) >= form.OWNER.size:
            segments.append(_Segment(offset, item, (len(body) - form.OWNER.size) // item.itemsize))
            room += segments[-1].room
            if written_at := form.OWNER.unpack_from(body)[0]:
                shift = offset - written_at  # other than 0 in traces that were joined end to end
        elif kind == form.NOTE_SEGMENT and is_whole:
            try:
                notes.add(offset, body, shift=shift)
            except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
                is_whole = False
        damaged += not is_whole
    return notes, segments, damaged, size


def _events_in(found: np.ndarray) -> np.ndarray:
    if found.dtype == EVENT:
        return found if found["tag"].all() else found[found["tag"] != 0]
    burst, place = np.nonzero(found["starts"] != _UNUSED)
    events, starts = found["event"][burst], found["starts"][burst, place]
    with np.errstate(all="ignore"):  # damage is found out later
        events["seconds"] += (events["start"] * 1e-9 * place).astype(np.float32)
    events["extra"] = np.where(events["extra"] < 0, starts, events["extra"])
    events["start"] = starts
    return events


def _gather(file: BinaryIO, notes: _Notes, segments: list[_Segment]) -> Trace:
    room = sum(it.room for it in segments)
    events = _Columns(room, "u1", "u4", "u4", "i8", "u4", "f4", "?", "f8")
    questions, fetches = _Columns(room, "u4", "f8", "u4", "f4"), _Columns(room, *["f8"] * 4)
    offsets = np.append(notes.offsets, 2**62)
    note_kinds, numbers = np.append(notes.kinds, 0), np.append(notes.subjects, 0)
    sparse = np.append(notes.sparse, np.int64(0))
    sizes = np.array([*(it.size for it in notes.objects), 0], np.uint64)
    processes, damaged, first, last = dict[int, int](), 0, np.inf, -np.inf
    for offset, item, items in segments:
        file.seek(offset + form.HEADER.size)
        written_at, name, began = form.OWNER.unpack(file.read(form.OWNER.size))
        found = _events_in(np.frombuffer(file.read(items * item.itemsize), item))
        if not (len(found) and 0 < began < _MAX_SECONDS and written_at <= offset):
            damaged += len(found)
            continue
        kind = found["tag"] & form.KIND_MASK
        note = (found["tag"] - kind).astype(np.int64) + (offset - written_at)
        at = np.searchsorted(offsets, note)
        subject, start, length = numbers[at], found["start"], found["count"]
        sound = (offsets[at] == note) & (note_kinds[at] == _SUBJECT_OF_EVENT[kind])
        sound &= (abs(found["seconds"]) < _MAX_SECONDS) & (found["extra"] >= 0)
        sound &= found["extra"] <= _MAX_OBJECT_BYTES
        is_range = kind <= form.PREFETCH
        size = sizes[np.where(sound & is_range, subject, -1)]
        sound &= ~is_range | (length == 0) | ((start <= size) & (start + length <= size))
        damaged += len(found) - int(sound.sum())
        if not sound.any():
            continue
        time = np.where(sound, found["seconds"], 0).astype(np.float64) + began
        first, last = min(first, time[sound][0]), max(last, time.max())
        process = np.full(len(found), processes.setdefault(name, len(processes)))
        wanted = sound & ((is_range & (length > 0)) | (kind == form.LOOP))
        events.extend(
            wanted, kind, subject, process, start, length, found["extra"], sparse[at], time
        )
        questions.extend(sound & (kind == form.QUESTION), subject, time, length, found["extra"])
        fetches.extend(sound & (kind == form.FETCH), start, time, length / 1e6, found["extra"])
    return Trace(
        objects=notes.objects,
        loops=notes.loops,
        events=Events(*events.sorted_by_last()),
        questions=Questions(*questions.filled()),
        fetches=Fetches(*fetches.filled()),
        settings=dict(notes.settings.most_common(1)[0][0]) if notes.settings else {},
        processes=len(processes),
        seconds=float(max(0, last - first)),
        damaged=damaged,
        share_read=1,
        copies=Copies(
            sum(it.overhead_bytes for it in notes.copies.values()),
            max((it.held_bytes for it in notes.copies.values()), default=0),
        ),
    )


class _Columns:
    """Room that is never touched takes no memory, so each set of columns can have the most."""

    def __init__(self, room: int, *dtypes: str) -> None:
        self._columns, self._length = [np.empty(room, dtype) for dtype in dtypes], 0

    def extend(self, wanted: np.ndarray, *values: np.ndarray) -> None:
        if count := int(wanted.sum()):
            for column, it in zip(self._columns, values, strict=True):
                column[self._length :][:count] = it if count == len(it) else it[wanted]
            self._length += count

    def filled(self) -> list[np.ndarray]:
        return [column[: self._length] for column in self._columns]

    def sorted_by_last(self) -> list[np.ndarray]:
        """The other columns. One at a time is copied, to bound the memory."""
        key = self._columns.pop()[: self._length]
        if (key[1:] < key[:-1]).any():
            order = key.argsort(kind="stable")
            del key
            for column in self.filled():
                column[:] = column[order]
        return self.filled()
