"""Records reads for `millpond tune`.

A process's first events go straight to the file. Later ones gather in memory, which takes no system
call, and are saved five times a second and at exit. The file is not mapped, since emptying it would
then crash every process that records.
"""

import io
import json
import logging
import mmap
import os
import stat
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import ClassVar, TypeVar

from xxhash import xxh32_intdigest

from .._base import (
    FileVersion,
    ForkSafeLock,
    call_at_exit,
    digest,
    inode_of,
    start_afresh_after_forks,
    start_thread,
)
from .._settings import CacheConfig
from . import _trace_format as form
from ._segments import BurstSegment, EmptiedError, EventSegment, Segment

REPLAYED_SETTINGS = ("block_size", "memory_bytes", "disk_bytes", "max_staleness", "concurrency")
_FIRST_SEGMENT_EVENTS, _MAX_SEGMENT_EVENTS = 64, 2**14
_BURST_BYTES, _MAX_SEGMENT_BURSTS = form.EVENT.size + 8 * form.BURST_READS, 128
_READS_BEFORE_BURST, _BURST_INTERVAL_SECONDS = 64, 50e-6
_EVENTS_SAVED_AT_ONCE, _SAVE_SECONDS = 1024, 0.2
_NO_SLOTS, _NO_TURNS = memoryview(b""), iter(range(0))
_MAX_COUNT = 2**31  # a longer range becomes several events
_MAX_REMEMBERED_NOTES = 2**17

Kind = TypeVar("Kind", bound=Segment)

_log = logging.getLogger("millpond.cache")


def _no_room(event: bytes) -> None:
    raise ValueError  # as a full mapping does


class Recorder:
    """This process's way into one trace file. Once open it never raises: it warns and stops."""

    _shared: ClassVar[dict[Path, "Recorder"]] = {}
    _sharing = ForkSafeLock()

    @classmethod
    def of(cls, config: CacheConfig) -> "Recorder | None":
        if not (path := config.trace):
            return None
        with cls._sharing:
            recorder = cls._shared.get(path)
            if not recorder or not recorder._is_current():
                recorder = cls._shared[path] = cls(path)
        settings = {name: getattr(config, name) for name in REPLAYED_SETTINGS}
        recorder._note(("settings", *settings.values()), lambda: ["settings", settings])
        return recorder

    def __init__(self, path: Path) -> None:
        self._path, self._notes, self._stopped = path, dict[object, int](), False
        self._file, self._opened_in = _open_for_appending(path), os.getpid()
        self._inode, self._end = os.fstat(self._file.fileno()).st_ino, 0
        # Appending ignores the position that a write asks for.
        self._placer = io.FileIO(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+")
        self._lock = ForkSafeLock()  # guards appending, and the list of segments
        start_afresh_after_forks(self)

    def __del__(self) -> None:
        for name in vars(self).keys() & {"_file", "_placer"}:
            getattr(self, name).close()

    def _is_current(self) -> bool:
        """Whether the file has been neither replaced nor emptied."""
        end, found = self._end, FileVersion.at(str(self._path))
        return found is not None and found.inode == self._inode and found.size >= end

    def start_afresh(self) -> None:
        self._segments: list[Segment] = []  # that may hold something unsaved
        self._events_until_gathering, self.is_gathering = _EVENTS_SAVED_AT_ONCE, False
        self._write: Callable[[bytes], object] = _no_room
        self._began, self._began_at = monotonic(), time.time()
        self._process = int.from_bytes(os.urandom(8))
        self._segment_events, self._segment_bursts = _FIRST_SEGMENT_EVENTS, 1
        self._spare_bursts = _NO_SLOTS

    def follow(
        self, *, identity: str, version: str, url: str, size: int | None, block_size: int | None
    ) -> "ObjectTrace":
        key = (identity, version, size)

        def fields() -> list[object]:
            return ["object", digest(*key)[:16], url, size, block_size]

        return ObjectTrace(self, self._note(key, fields), fields)

    def question(self, topic: object, version: str | None, *, seconds: float = 0) -> None:
        note = self._note(topic, lambda: ["topic", digest(topic)[:16]])
        self.add(note + form.QUESTION, 0, xxh32_intdigest(ascii(version).encode()), seconds)

    def copy(self, key: str, *, overhead_bytes: int, held_bytes: int) -> None:
        fields = ["copy", key[:16], overhead_bytes, held_bytes]
        self._note(tuple(fields), lambda: fields)

    def loop(self, objects: Iterable["ObjectTrace"], windows: Sequence[tuple[int, int]]) -> None:
        key = (tuple(it.note for it in objects), tuple(windows))
        self.add(self._note(key, lambda: ["loop", *key]) + form.LOOP, 0, 0, 0)

    def add(self, tag: int, start: int, count: int, extra: float) -> None:
        while count > _MAX_COUNT and tag & form.KIND_MASK < form.LOOP:
            self.add(tag, start, _MAX_COUNT, start)
            start, count, extra = start + _MAX_COUNT, count - _MAX_COUNT, start + _MAX_COUNT
        event = form.EVENT.pack(start, count, extra, tag, monotonic() - self._began)
        while not self._stopped:
            write = self._write
            try:
                write(event)
                if not self.is_gathering:
                    self._note_event()
                return
            except ValueError:
                with self._lock:
                    if self._write is write:
                        self._start_segment()

    def _note(self, key: object, fields: Callable[[], list[object]]) -> int:
        if (offset := self._notes.get(key)) is None:
            text = json.dumps(fields(), separators=(",", ":")).encode()
            with self._lock:
                if len(self._notes) >= _MAX_REMEMBERED_NOTES:
                    self._notes.clear()
                offset = self._append(form.NOTE_SEGMENT, text + b" " * (-len(text) % 8))
                self._notes[key] = offset = offset & ~form.KIND_MASK
        return offset

    def burst(self, tag: int, count: int, run_start: int, interval: float) -> memoryview:
        """Slots for the starts of reads that are otherwise alike. None are given once it stops."""
        with self._lock:
            if not self._spare_bursts:
                size = self._segment_bursts * _BURST_BYTES
                self._segment_bursts = min(2 * self._segment_bursts, _MAX_SEGMENT_BURSTS)
                if not (segment := self._add_segment(BurstSegment, b"\xff" * size)):
                    return _NO_SLOTS
                self._spare_bursts = segment.lend()
            room, self._spare_bursts = (
                self._spare_bursts[:_BURST_BYTES],
                self._spare_bursts[_BURST_BYTES:],
            )
        seconds = monotonic() - self._began
        form.EVENT.pack_into(room, 0, int(interval * 1e9), count, run_start, tag, seconds)
        return room[form.EVENT.size :].cast("Q")

    def save(self) -> None:
        """Write what has gathered in memory."""
        with self._lock:
            for segment in list(self._segments):
                is_finished = segment.is_finished  # first, so that nothing comes after the saving
                self._save(segment)
                if is_finished:
                    self._segments.remove(segment)

    def _save(self, segment: Segment) -> None:
        try:
            segment.save(self._placer.fileno())  # even once it has stopped, for lack of new room
        except OSError as error:
            self._stop(error)

    def _note_event(self) -> None:
        self._events_until_gathering -= 1
        for segment in self._segments[-2:]:  # another thread may have started one since
            self._save(segment)
        if self._events_until_gathering <= 0:
            call_at_exit(save_traces)
            self.is_gathering = self.is_gathering or start_thread(self._keep_saving)

    def _keep_saving(self) -> None:
        while not self._stopped and self._is_current():
            time.sleep(_SAVE_SECONDS)
            self.save()

    def _start_segment(self) -> None:
        room = bytes(self._segment_events * form.EVENT.size)
        self._segment_events = min(2 * self._segment_events, _MAX_SEGMENT_EVENTS)
        if segment := self._add_segment(EventSegment, room):
            self._write = segment.room.write

    def _add_segment(self, kind: type[Kind], room: bytes) -> Kind | None:
        offset = self._append(kind.code, bytes(form.OWNER.size) + room)
        if self._stopped:
            return None
        owner = form.OWNER.pack(offset, self._process, self._began_at)
        segment = kind(offset, owner, room)
        try:
            segment.sign(self._placer.fileno())
        except OSError as error:
            self._stop(error)
            return None
        self._segments.append(segment)
        return segment

    def _append(self, kind: int, body: bytes) -> int:
        """Where the segment landed."""
        if self._stopped:
            return 0
        length = form.HEADER.size + len(body)
        try:
            if self._opened_in != os.getpid():  # a position shared with the parent tells us nothing
                if inode_of(str(self._path)) != self._inode:
                    raise OSError("it was removed or replaced")
                self._file.close()
                self._file, self._opened_in = _open_for_appending(self._path), os.getpid()
            header = form.HEADER.pack(form.MAGIC, form.FORMAT_VERSION, kind, length)
            if self._file.write(header + body) != length:
                raise OSError("the volume is full")
            if (end := self._file.tell()) >= form.MAX_TRACE_BYTES:
                raise OSError("it has reached 4 GiB")
            if end - length < self._end:
                raise EmptiedError
            self._end = end
        except (OSError, ValueError) as error:
            self._stop(error)
            return 0
        return end - length

    def _stop(self, cause: Exception) -> None:
        with suppress(OSError):  # a save that raced with emptying has left a hole
            if os.pread(self._placer.fileno(), 1, 0) == b"\0":
                self._placer.truncate(0)
        if isinstance(cause, EmptiedError):
            self._inode = -1  # so that later readers start anew
        if not self._stopped:
            _log.warning("no more reads are recorded in %s: %s", self._path, cause)
        self._stopped, self._write = True, len


def save_traces() -> None:
    for recorder in list(Recorder._shared.values()):
        recorder.save()


def _open_for_appending(path: Path) -> io.FileIO:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o600)
    except OSError as cause:
        # A plain OSError, since callers take FileNotFoundError and its kin to be about their URL.
        raise OSError(
            f"cannot record reads in {path}: {cause.strerror}; set trace to another file"
        ) from cause
    expected = form.HEADER.pack(form.MAGIC, form.FORMAT_VERSION, 0, 0)[: len(form.MAGIC) + 2]
    is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
    if not is_file or os.pread(descriptor, len(expected), 0) not in (b"", expected):
        os.close(descriptor)
        raise ValueError(
            f"trace is {path}, which is not a trace in this millpond's format; name a new file"
        )
    return io.FileIO(descriptor, "a+")


class ObjectTrace:
    """Records what happens to one version of one object."""

    def __init__(self, recorder: Recorder, note: int, fields: Callable[[], list[object]]) -> None:
        self.recorder, self.note, self._fields = recorder, note, fields

    def sparse(self) -> "ObjectTrace":
        """For a reader that fetches pages where the blocks are large."""
        note = self.recorder._note(("sparse", self.note), lambda: [*self._fields(), True])
        return ObjectTrace(self.recorder, note, self._fields)

    def read(self, start: int, count: int, run_start: int) -> None:
        self.recorder.add(self.note + form.READ, start, count, run_start)

    def map(self, start: int, view: memoryview) -> None:
        if not isinstance(view.obj, mmap.mmap):  # a copy pins nothing
            self.read(start, len(view), start)
            return
        add = self.recorder.add
        add(self.note + form.MAP, start, len(view), start)
        release = weakref.finalize(view.obj, add, self.note + form.RELEASE, start, len(view), start)
        release.atexit = False

    def prefetch(self, start: int, stop: int) -> None:
        if start < stop:
            self.recorder.add(self.note + form.PREFETCH, start, stop - start, start)

    def fetch(self, count: int, *, began: float, answered: float) -> None:
        """One request has ended. The times are by `time.monotonic`."""
        microseconds = min(int((answered - began) * 1e6), _MAX_COUNT)
        self.recorder.add(self.note + form.FETCH, count, microseconds, monotonic() - began)


class FileTrace:
    """Records one open file's reads.

    An event would add a tenth to a warm read, and even a call shows. So while reads come quickly
    and differ only in their start, the file itself stores that in `slots[next(turns)]`. They are
    alike if they have this `count` and this `run`: where their run began, or -1 if scattered.
    """

    __slots__ = ("__weakref__", "_alike", "_object", "_since", "count", "run", "slots", "turns")

    def __init__(self, trace: ObjectTrace) -> None:
        self._object = trace
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self.count, self.run, self._alike, self._since = -1, -1, 0, 0.0
        self.slots, self.turns = _NO_SLOTS, _NO_TURNS

    def read(self, start: int, count: int, run_start: int) -> None:
        """For a read that no slot is ready for."""
        trace, run = self._object, -1 if start == run_start else run_start
        trace.read(start, count, run_start)
        if count != self.count or run != self.run:
            self.count, self.run, self._alike = count, run, 0
            self.turns, self._since = _NO_TURNS, monotonic()
        self._alike += 1
        if self._alike >= _READS_BEFORE_BURST:
            now = monotonic()
            interval, self._alike, self._since = (now - self._since) / self._alike, 0, now
            is_quick = interval < _BURST_INTERVAL_SECONDS and trace.recorder.is_gathering
            if is_quick and count <= _MAX_COUNT:
                self.slots = trace.recorder.burst(trace.note + form.READ, count, run, interval)
                self._alike = len(self.slots)
                self.turns = iter(range(self._alike))
