"""Small facts about a store, kept with the time at which they were confirmed.

A record's payload is JSON: {"value", "version", "since", "confirmed", "replaced"}. Its
times are by the wall clock, so it also notes when the machine booted by that clock, which shows by
how much the clock has been set back since. That comes first, under a repeated key, which readers
of JSON drop: release 0.1.0 would fail on a new key.
"""

import json
import re
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .._base import FileVersion, Lru, boot_time, digest, set_back_since
from .._disk import DiskTier, Whole, write_together

_PARSED_BYTES = 64 * 2**20
_MAX_MARKS = 2**16

_BOOTED = re.compile(rb'\{"replaced":\{"booted":(-?\d+\.\d+)\}')

_encode = json.JSONEncoder(separators=(",", ":")).encode


class Topic(NamedTuple):
    kind: str  # which question was asked
    subject: str  # about what: a slash-separated name, free of credentials

    @property
    def name(self) -> str:
        return f"r-{digest(*self)}"

    @property
    def host(self) -> str:
        """Or the bucket, where that is all that tells stores apart."""
        return "/".join(self.subject.split("/", 3)[:3])


class Record(NamedTuple):
    value: Any
    version: str | None  # equal versions mean that nothing changed in between
    since: float  # when this version was first seen
    confirmed: float  # when the latest question was sent, so never later than the truth it saw
    replaced: bool = False  # whether another version was seen before


class Dated(NamedTuple):
    """A record, with the `boot_time` of the clock that its times are by."""

    record: Record
    booted: float

    @classmethod
    def parse(cls, payload: bytes) -> "Dated":
        booted = _BOOTED.match(payload)
        return cls(Record(**json.loads(payload)), float(booted[1]) if booted else boot_time())

    def payload(self) -> bytes:
        fields = _encode(self.record._asdict())[1:]
        return f'{{"replaced":{{"booted":{self.booted:.6f}}},{fields}'.encode()

    def by_this_clock(self) -> Record:
        record = self.record
        if not (jump := set_back_since(self.booted)):
            return record
        # For an object with no version, `since` stands in for one, and so has to stay.
        since = record.since if record.version is None else record.since - jump
        return record._replace(since=since, confirmed=record.confirmed - jump)


class _Parsed(NamedTuple):
    dated: Dated
    file: FileVersion | None  # what the folder showed for it


class Records:
    """The recorded answers, in the cache folder and parsed in memory.

    The folder has the last word, so that one process's invalidation reaches the others.
    """

    def __init__(self, disk: DiskTier | None) -> None:
        self._disk = disk
        self._parsed: Lru[Topic, _Parsed] = Lru(_PARSED_BYTES)
        # When things were invalidated here. These hold even if the folder cannot be changed,
        # and against an answer that was already on its way.
        self._voided: dict[Topic | str, tuple[float, float]] = {}  # with the boot time

    def get(self, topic: Topic) -> Record | None:
        known, name = self._parsed.get(topic), topic.name
        file = self._file_of(name)
        dated = known.dated if known and known.file == file else None
        if self._disk and file:
            if not dated and (payload := self._disk.read(name)):
                self._note(topic, dated := Dated.parse(payload), file, len(payload))
            self._disk.space.touch(name)
        record = dated.by_this_clock() if dated else None
        return record if record and not self._is_void(topic, record) else None

    def put(self, topic: Topic, record: Record, *, persist: bool = True) -> None:
        self.put_many([(topic, record)], persist=persist)

    def put_many(self, records: Sequence[tuple[Topic, Record]], *, persist: bool = True) -> None:
        booted = boot_time()
        kept = [(topic, Dated(it, booted)) for topic, it in records if not self._is_void(topic, it)]
        entries = [Whole(topic.name, dated.payload(), topic.subject) for topic, dated in kept]
        written = write_together(self._disk, entries) if self._disk and persist else set()
        if self._disk:
            # Or other processes would go on with the old ones.
            self._disk.discard([it.name for it in entries if it.name not in written])
            self._disk.space.tally.publish()  # the requests that gave these answers
        for (topic, dated), entry in zip(kept, entries, strict=True):
            if entry.name in written and len(entries) > 1:  # most are never asked for again here
                self._parsed.discard(topic)
            else:
                self._note(topic, dated, self._file_of(entry.name), len(entry.payload))

    def discard(self, topic: Topic) -> None:
        self._parsed.discard(topic)
        if self._disk:
            self._disk.discard([topic.name])

    def forget(self, topics: Iterable[Topic], *, under: str | None = None) -> None:
        """Void all answers so far on these topics, and on subjects in the folder `under`."""
        topics, now = list(topics), (time.time(), boot_time())
        for mark in [*topics, under] if under is not None else topics:
            self._voided.pop(mark, None)
            self._voided[mark] = now
        if len(self._voided) > _MAX_MARKS:
            self._parsed.clear()
            for mark in list(self._voided)[: _MAX_MARKS // 2]:
                self._voided.pop(mark, None)
        if self._disk:
            self._disk.discard([topic.name for topic in topics], about=under)

    def _is_void(self, topic: Topic, record: Record) -> bool:
        if not (voided := self._voided):
            return False
        subject = topic.subject
        folders = (subject[: at + 1] for at, letter in enumerate(subject) if letter == "/")
        marks = filter(None, map(voided.get, (topic, *folders)))
        return any(record.confirmed <= at - set_back_since(booted) for at, booted in marks)

    def _note(self, topic: Topic, dated: Dated, file: FileVersion | None, size: int) -> None:
        # Several huge listings must fit, or each question would parse one again.
        self._parsed.put(topic, _Parsed(dated, file), min(1024 + 4 * size, _PARSED_BYTES // 8))

    def _file_of(self, name: str) -> FileVersion | None:
        return FileVersion.at(self._disk.folder.entry_path(name)) if self._disk else None
