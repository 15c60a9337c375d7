"""What the store had answered when a fetch, a local copy or a pin last came out whole.

The records follow the store, so after a failed update they name a version that is not on disk.
A keep is a copy of the records that named the last whole one. It is filed as a record of its own,
and with its pin or lease if it has one. `_cut_off.py` brings it out when the store is out of reach.
"""

import json
import math
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, cast

from ...cache._base import digest
from ...cache._records import Record, Records, Topic
from ...cache._settings import override
from .._stores import ObjectInfo
from ._catalog import Catalog
from ._remote_blob import RemoteBlob
from ._selection import Choice, Selection

KEPT_LEAD_SECONDS = 1e10  # a keep's answers are dated this far ahead, so that they outrank others
_FORMAT = 1
_MAX_KEEPS_A_SUBJECT = 8

Lookup = Callable[[Topic], Record | None]


class Keep(NamedTuple):
    request: str  # names the URL as it was given, with `include` and `exclude`
    choice: Choice | None  # None if the path holds a credential
    url: str
    place: str  # the subject of the path as it was given
    subjects: list[str]  # under which it is filed: all that it answers for lies below them
    contents: str  # equal for two keeps of the same files
    made: float
    records: list[list[Any]]  # a topic's fields, then its record's

    def encode(self) -> list[Any]:
        return [_FORMAT, *self]

    @classmethod
    def decode(cls, fields: list[Any]) -> "Keep | None":
        """None for a later release's."""
        if fields[0] != _FORMAT:
            return None
        keep = cls(*fields[1:])
        return keep._replace(choice=keep.choice and Choice(*keep.choice))

    def attachment(self) -> bytes:
        return json.dumps(self.encode(), separators=(",", ":")).encode()

    def replaces(self, other: "Keep") -> bool:
        """Whether it is a later version of all that the other holds."""
        is_unfiltered = self.choice and self.choice.include is None and not self.choice.exclude
        covers = is_unfiltered and f"{other.place}/".startswith(f"{self.place}/")
        return self.made > other.made and bool(covers or self.request == other.request)


class _Overlay:
    def __init__(self, records: Records, first: Lookup) -> None:
        self._records, self._first = records, first

    def get(self, topic: Topic) -> Record | None:
        return self._first(topic) or self._records.get(topic)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._records, name)


class View(Catalog):
    """The same store, by other records and settings."""

    def __init__(self, catalog: Catalog, records: Records, **settings: object) -> None:
        self._given = records
        super().__init__(catalog.spec, override(catalog.config, settings))

    def _records_to_go_by(self) -> Records:
        return self._given


def overlaid(catalog: Catalog, first: Lookup) -> Records:
    """The cache's records, with the answers of `first` laid over them."""
    return cast(Records, _Overlay(catalog.cache.records, first))


def offline_view(catalog: Catalog, first: Lookup = lambda topic: None) -> Catalog:
    """The store as the records show it. Looking is neither counted nor traced."""
    settings = {"offline": True, "max_staleness": math.inf, "trace": None}
    return View(catalog, overlaid(catalog, first), **settings)


def request_name(catalog: Catalog, choice: Choice) -> str:
    patterns = (choice.include and sorted(choice.include), sorted(choice.exclude))
    return digest(catalog.backend.subject(choice.path), *patterns)


def shelf_of(catalog: Catalog, path: str) -> str:
    """The subject to file a keep under: those of the path and of all below it begin so."""
    return catalog.backend.prefixes_below(path)[0].removesuffix("/")


def contents_of(blobs: Mapping[str, RemoteBlob]) -> str:
    return digest([(name, it.identity, it.version, it.size) for name, it in blobs.items()])


def keep_of(
    choice: Choice, selection: Selection, blobs: Mapping[str, RemoteBlob], *, is_copy: bool
) -> Keep:
    """Call it before the download, while the records are still those that the selection saw."""
    catalog, backend, now = selection.catalog, selection.catalog.backend, time.time()
    top = next(iter(blobs.values())).path if selection.is_single_file else selection.root
    subjects = [
        shelf_of(catalog, it) for it in (top, backend.branch_of(choice.path)) if it is not None
    ]
    records = {
        topic: record._replace(confirmed=record.confirmed % KEPT_LEAD_SECONDS)
        for topic, record in _records_behind(choice, selection).items()
        if f"{topic.subject}/".startswith(tuple(f"{it}/" for it in subjects))
        and (not isinstance(record.value, dict) or all(map(backend.is_public, record.value)))
    }
    for name, blob in blobs.items():
        entry = blob.entry
        if is_copy and blob.source.survey:  # which may be evicted, and a whole file does without
            entry = ObjectInfo(blob.version, entry.fields | {"size": blob.size})
        since = selection.files[name].since
        records[Topic("stat", backend.subject(blob.path))] = Record(entry, entry.token, since, now)
    return Keep(
        request=request_name(catalog, choice),
        choice=choice if backend.is_public(choice.path) else None,
        url=backend.describe(choice.path),
        place=backend.subject(choice.path).removesuffix("/."),
        subjects=subjects,
        contents=contents_of(blobs),
        made=now,
        records=[[*topic, *record] for topic, record in records.items()],
    )


def _records_behind(choice: Choice, selection: Selection) -> dict[Topic, Record]:
    """Those that a reader without the store needs, to make the same selection again."""
    catalog, root, used = selection.catalog, selection.root, dict[Topic, Record]()

    def note(topic: Topic) -> Record | None:
        if record := catalog.records.get(topic):
            used[topic] = record
        return record

    view = offline_view(catalog, note)
    with suppress(OSError):
        choice.select(view)
    search = Topic("find", catalog.backend.subject(root))
    if not (selection.is_single_file or catalog.backend.is_pattern(choice.path) or search in used):
        with suppress(OSError):  # a search of a folder above has answered for this one
            names = {
                path[len(root.rstrip("/")) :]: it for path, it in view.find(root, None).items()
            }
            used[search] = Record(names, None, now := time.time(), now)
    return used


def filed_for(catalog: Catalog, choice: Choice) -> list[Keep]:
    path = catalog.backend.branch_of(choice.path) or choice.path
    return filed_under(catalog, shelf_of(catalog, path))


def filed_under(catalog: Catalog, subject: str) -> list[Keep]:
    record = catalog.cache.records.get(Topic("kept", subject))
    return _decoded(record.value) if record else []


def held_under(catalog: Catalog, subject: str) -> list[tuple[Keep, bool]]:
    """Those of leases and pins, each with whether it is a pin's."""
    return [
        (keep, hold.is_pin)
        for hold in catalog.cache.tiers.holds()
        if subject in hold.subjects
        for keep in _decoded([json.loads(hold.attachment)])
    ]


def file_keep(catalog: Catalog, keep: Keep) -> None:
    """Call it once all the files are on disk."""
    for subject in keep.subjects if catalog.cache.disk_bytes else ():
        filed = filed_under(catalog, subject)
        is_same = filed and (filed[-1].request, filed[-1].contents) == (keep.request, keep.contents)
        if is_same and not held_under(catalog, subject):  # else it must be dated after those
            continue
        others = [it for it in filed if it.request != keep.request][1 - _MAX_KEEPS_A_SUBJECT :]
        value, now = [it.encode() for it in (*others, keep)], time.time()
        catalog.cache.records.put(Topic("kept", subject), Record(value, None, now, now))


def _decoded(encoded: Iterable[list[Any]]) -> list[Keep]:
    return [keep for fields in encoded if (keep := Keep.decode(fields))]
