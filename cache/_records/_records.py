"""Small facts about a store, kept with the time at which they were confirmed.

A record's payload is JSON: {"value", "version", "since", "confirmed", "replaced"}.
"""

import json
import threading
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from cachetools import LRUCache

from .._base import FileVersion, digest, start_afresh_after_forks
from .._disk import DiskTier

_PARSED_BYTES = 64 * 2**20
_MAX_MARKS = 2**16


class Topic(NamedTuple):
    kind: str  # which question was asked
    subject: str  # about what: a slash-separated name, free of credentials

    @property
    def name(self) -> str:
        return f"r-{digest(*self)}"


class Record(NamedTuple):
    value: Any
    version: str | None  # equal versions mean that nothing changed in between
    since: float  # when this version was first seen
    confirmed: float  # when the latest question was sent, so never later than the truth it saw
    replaced: bool = False  # whether another version was seen before


class _Parsed(NamedTuple):
    record: Record
    file: FileVersion | None  # what the folder showed for it
    weight: int


class Records:
    """The recorded answers, in the cache folder and parsed in memory.

    The folder has the last word, so that one process's invalidation reaches the others.
    """

    def __init__(self, disk: DiskTier | None) -> None:
        self._disk = disk
        self._parsed: LRUCache[Topic, _Parsed] = self._empty()
        # When things were invalidated here. These hold even if the folder cannot be changed,
        # and against an answer that was already on its way.
        self._voided: dict[Topic | str, float] = {}
        self._lock = threading.Lock()
        start_afresh_after_forks(self)

    @staticmethod
    def _empty() -> "LRUCache[Topic, _Parsed]":
        # Several huge listings must fit, or each question would parse one again.
        return LRUCache(
            _PARSED_BYTES, getsizeof=lambda entry: min(entry.weight, _PARSED_BYTES // 8)
        )

    def start_afresh(self) -> None:
        if self._lock.locked():  # a thread of the parent was half-way through a change
            self._lock, self._parsed = threading.Lock(), self._empty()

    def get(self, topic: Topic) -> Record | None:
        with self._lock:
            known = self._parsed.get(topic)
        file = self._file_of(topic)
        record = known.record if known and known.file == file else None
        if self._disk and file:
            if not record and (payload := self._disk.read(topic.name)):
                record = Record(**json.loads(payload))
                self._note(topic, record, file, len(payload))
            self._disk.space.touch(topic.name)
        return record if record and not self._is_void(topic, record) else None

    def put(self, topic: Topic, record: Record, *, persist: bool = True) -> None:
        if self._is_void(topic, record):
            return
        payload = json.dumps(record._asdict(), separators=(",", ":")).encode()
        if self._disk and not (persist and self._disk.write(topic.name, payload, topic.subject)):
            self._disk.discard([topic.name])  # or other processes would go on with the old one
        self._note(topic, record, self._file_of(topic), len(payload))
        if self._disk:
            self._disk.space.tally.publish()  # the request that gave this answer

    def discard(self, topic: Topic) -> None:
        with self._lock:
            self._parsed.pop(topic, None)
        if self._disk:
            self._disk.discard([topic.name])

    def forget(self, topics: Iterable[Topic], *, under: str | None = None) -> None:
        """Void all answers so far on these topics, and on subjects in the folder `under`."""
        topics, now = list(topics), time.time()
        with self._lock:
            for mark in [*topics, under] if under is not None else topics:
                self._voided.pop(mark, None)
                self._voided[mark] = now
            if len(self._voided) > _MAX_MARKS:
                self._voided = dict(list(self._voided.items())[_MAX_MARKS // 2 :])
                self._parsed.clear()
        if self._disk:
            self._disk.discard([topic.name for topic in topics], about=under)

    def _is_void(self, topic: Topic, record: Record) -> bool:
        if not (voided := self._voided):
            return False
        subject = topic.subject
        folders = (subject[: at + 1] for at, letter in enumerate(subject) if letter == "/")
        return any(record.confirmed <= voided.get(mark, -1) for mark in (topic, *folders))

    def _note(self, topic: Topic, record: Record, file: FileVersion | None, size: int) -> None:
        with self._lock:
            self._parsed[topic] = _Parsed(record, file, 1024 + 4 * size)

    def _file_of(self, topic: Topic) -> FileVersion | None:
        return FileVersion.at(self._disk.folder.entry_path(topic.name)) if self._disk else None
