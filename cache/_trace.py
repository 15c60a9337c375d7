"""Records reads for `millpond tune`.

Events are stored straight into a shared mapping of the file. That takes no system call, and
nothing is lost when a process is killed or leaves through `os._exit`.
"""

import io
import json
import logging
import mmap
import os
import stat
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from time import monotonic
from typing import ClassVar

from xxhash import xxh32_intdigest

from . import _trace_format as form
from ._config import CacheConfig
from ._forks import ForkSafeLock, start_afresh_after_forks
from ._locks import inode_of
from ._source import digest

REPLAYED_SETTINGS = ("block_size", "memory_bytes", "disk_bytes", "max_staleness", "concurrency")
_FIRST_SEGMENT_EVENTS, _MAX_SEGMENT_EVENTS = 64, 2**14
_MAX_COUNT = 2**31  # a longer range becomes several events
_MAX_REMEMBERED_NOTES = 2**17

_log = logging.getLogger("millpond.cache")
_pack = form.EVENT.pack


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
            if not recorder or recorder._inode != inode_of(str(path)):
                recorder = cls._shared[path] = cls(path)
        settings = {name: getattr(config, name) for name in REPLAYED_SETTINGS}
        recorder._note(("settings", *settings.values()), lambda: ["settings", settings])
        return recorder

    def __init__(self, path: Path) -> None:
        self._path, self._notes, self._stopped = path, dict[object, int](), False
        self._file, self._opened_in = _open_for_appending(path), os.getpid()
        self._inode = os.fstat(self._file.fileno()).st_ino
        start_afresh_after_forks(self)

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def start_afresh(self) -> None:
        self._lock = threading.RLock()  # guards appending; a finalizer may come in while it is held
        self.write: Callable[[bytes], object] = _no_room
        self.began, self._began_at = monotonic(), time.time()
        self._process = int.from_bytes(os.urandom(8))
        self._segment_events = _FIRST_SEGMENT_EVENTS

    def follow(
        self, *, identity: str, version: str, url: str, size: int, block_size: int | None
    ) -> "ObjectTrace":
        key = (identity, version, size)
        note = self._note(key, lambda: ["object", digest(*key)[:16], url, size, block_size])
        return ObjectTrace(self, note)

    def question(self, topic: object, version: str | None, *, seconds: float = 0) -> None:
        note = self._note(topic, lambda: ["topic", digest(topic)[:16]])
        self.add(note + form.QUESTION, 0, xxh32_intdigest(ascii(version).encode()), seconds)

    def loop(self, objects: Iterable["ObjectTrace"], windows: Sequence[tuple[int, int]]) -> None:
        key = (tuple(it.note for it in objects), tuple(windows))
        self.add(self._note(key, lambda: ["loop", *key]) + form.LOOP, 0, 0, 0)

    def add(self, tag: int, start: int, count: int, extra: float) -> None:
        while count > _MAX_COUNT and tag & form.KIND_MASK < form.LOOP:
            self.add(tag, start, _MAX_COUNT, start)
            start, count, extra = start + _MAX_COUNT, count - _MAX_COUNT, start + _MAX_COUNT
        event = _pack(start, count, extra, tag, monotonic() - self.began)
        while not self._stopped:
            write = self.write
            try:
                write(event)
                return
            except ValueError:
                with self._lock:
                    if self.write is write:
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

    def _start_segment(self) -> None:
        # The zeros are written, not left as a hole, so that a full volume cannot fault a store.
        body = bytes(form.OWNER.size + self._segment_events * form.EVENT.size)
        self._segment_events = min(2 * self._segment_events, _MAX_SEGMENT_EVENTS)
        offset = self._append(form.EVENT_SEGMENT, body)
        if self._stopped:
            return
        lead = offset % mmap.ALLOCATIONGRANULARITY + form.HEADER.size
        try:
            pages = mmap.mmap(
                self._file.fileno(), lead + len(body), offset=offset + form.HEADER.size - lead
            )
        except (OSError, ValueError) as error:
            self._stop(error)
            return
        pages.seek(lead)
        pages.write(form.OWNER.pack(offset, self._process, self._began_at))
        self.write = pages.write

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
        except (OSError, ValueError) as error:
            self._stop(error)
            return 0
        return end - length

    def _stop(self, cause: Exception) -> None:
        _log.warning("no more reads are recorded in %s: %s", self._path, cause)
        self._stopped, self.write = True, len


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

    __slots__ = ("_read_tag", "_recorder", "note")

    def __init__(self, recorder: Recorder, note: int) -> None:
        self._recorder, self.note, self._read_tag = recorder, note, note + form.READ

    def read(self, start: int, count: int, run_start: int) -> None:
        recorder = self._recorder
        try:  # `add`, spelled out for the one path on which a call's cost shows
            recorder.write(
                _pack(start, count, run_start, self._read_tag, monotonic() - recorder.began)
            )
        except (ValueError, struct.error):
            recorder.add(self._read_tag, start, count, run_start)

    def map(self, start: int, view: memoryview) -> None:
        if not isinstance(view.obj, mmap.mmap):  # a copy pins nothing
            self.read(start, len(view), start)
            return
        add = self._recorder.add
        add(self.note + form.MAP, start, len(view), start)
        release = weakref.finalize(view.obj, add, self.note + form.RELEASE, start, len(view), start)
        release.atexit = False

    def prefetch(self, start: int, stop: int) -> None:
        if start < stop:
            self._recorder.add(self.note + form.PREFETCH, start, stop - start, start)

    def fetch(self, count: int, *, began: float, answered: float) -> None:
        """One request has ended. The times are by `time.monotonic`."""
        microseconds = min(int((answered - began) * 1e6), _MAX_COUNT)
        self._recorder.add(self.note + form.FETCH, count, microseconds, monotonic() - began)
