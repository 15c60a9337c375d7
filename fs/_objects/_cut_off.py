"""Records for a reader that cannot ask the store: the last whole version comes first."""

import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from ...cache._records import Freshness, Record, Records, Topic
from ...cache._settings import CacheConfig
from ._catalog import Catalog
from ._keeps import (
    KEPT_LEAD_SECONDS,
    Keep,
    Lookup,
    View,
    contents_of,
    filed_under,
    held_under,
    offline_view,
    overlaid,
    request_name,
)
from ._remote_blob import RemoteBlob
from ._selection import Choice

_REUSE_TIMES = 20  # a finding is reused for this many times as long as it took to make
_MAX_REUSE_SECONDS = 60.0
_MAX_FINDINGS = 4096
_MAX_FILES_COMPARED = 1000  # with their own records; of more, only the listing is looked at

Finding = TypeVar("Finding")


class _Filed(NamedTuple):
    keep: Keep
    is_held: bool = False
    is_pin: bool = False


class KeepingCatalog(Catalog):
    """A catalog that turns to keeps while it is offline, or its store is down."""

    def _records_to_go_by(self) -> Records:
        return _keeps_first(self, None)


def with_own_keep_first(catalog: Catalog, choice: Choice) -> Catalog:
    """For the job that made a keep, which has to find that one whatever others there are."""
    records = _keeps_first(catalog, request_name(catalog, choice))
    return catalog if records is catalog.records else View(catalog, records)


def _keeps_first(catalog: Catalog, request: str | None) -> Records:
    """The catalog's records, but for what keeps answer. The keep of `request` outranks the rest.

    A pin's keep answers until a later keep replaces it. Any other answers only while it is whole
    and the version that the records name is not.
    """
    config, tables = catalog.config, catalog.config.prefix.values()
    anywhere = {
        name: getattr(config, name) or any(table.get(name) for table in tables)
        for name in ("offline", "stale_on_error")
    }
    if not any(anywhere.values()):
        return catalog.cache.records
    return overlaid(catalog, _Keeps(catalog, request, replace(config, **anywhere)).answer)


class _Keeps:
    def __init__(self, catalog: Catalog, request: str | None, loosest: CacheConfig) -> None:
        self._catalog, self._request, self._loosest = catalog, request, loosest
        self._findings: dict[Hashable, tuple[float, Any]] = {}

    def answer(self, topic: Topic) -> Record | None:
        if not self._is_cut_off(self._loosest, topic):
            return None
        subject = topic.subject
        above = [subject[:at] for at, letter in enumerate(f"{subject}/") if letter == "/"][2:]
        filed = [it for folder in above for it in self._found(folder, self._filed_under, folder)]
        answers = [
            record
            for one in filed
            if self._is_cut_off(self._catalog.config.for_url(one.keep.url), topic)
            and (record := self._about(one, "records", self._records_of).get(topic))
            and self._about(one, "is needed", self._is_needed)
            and not any(it.keep.replaces(one.keep) and self._is_usable(it) for it in filed)
            and self._is_usable(one)
        ]
        return max(answers, key=lambda record: record.confirmed, default=None)

    def _is_cut_off(self, config: CacheConfig, topic: Topic) -> bool:
        cache = self._catalog.cache
        return not Freshness(cache.records, config, cache.stats).may_ask(topic)

    def _filed_under(self, subject: str) -> list[_Filed]:
        held = [_Filed(keep, True, is_pin) for keep, is_pin in held_under(self._catalog, subject)]
        return [*held, *map(_Filed, filed_under(self._catalog, subject))]

    def _records_of(self, filed: _Filed) -> dict[Topic, Record]:
        ahead = KEPT_LEAD_SECONDS * (1 + filed.is_pin + 2 * (filed.keep.request == self._request))
        records = {Topic(*fields[:2]): Record(*fields[2:]) for fields in filed.keep.records}
        return {
            topic: it._replace(confirmed=it.confirmed + ahead, replaced=False)
            for topic, it in records.items()
        }

    def _is_needed(self, filed: _Filed) -> bool:
        if filed.is_pin:
            return True
        current = self._contents_on_disk(filed.keep, lambda topic: None)
        if current == contents_of({}):  # the store was seen to have dropped it
            return filed.is_held
        is_ours = filed.keep.request == self._request
        return current is None or (is_ours and current == filed.keep.contents)

    def _is_usable(self, filed: _Filed) -> bool:
        return filed.is_held or not filed.keep.choice or self._about(filed, "whole", self._is_whole)

    def _is_whole(self, filed: _Filed) -> bool:
        records = self._about(filed, "records", self._records_of)
        return self._contents_on_disk(filed.keep, records.get) is not None

    def _contents_on_disk(self, keep: Keep, first: Lookup) -> str | None:
        """What the keep's request would select by these records. None unless all is on disk."""
        if not keep.choice:
            return None
        view = offline_view(self._catalog, first)
        try:
            blobs = keep.choice.select(view).blobs()
            few = blobs.values() if len(blobs) <= _MAX_FILES_COMPARED else ()
            latest = [RemoteBlob.current(view, blob.path) for blob in few]
        except OSError:
            return None
        return contents_of(blobs) if _are_on_disk([*blobs.values(), *latest]) else None

    def _about(self, filed: _Filed, what: str, find: Callable[[_Filed], Finding]) -> Finding:
        return self._found((what, filed.keep.request, filed.keep.made, *filed[1:]), find, filed)

    def _found(self, key: Hashable, find: Callable[[Any], Finding], argument: object) -> Finding:
        """Other processes change the folder, so nothing is known for long."""
        started = time.monotonic()
        if (known := self._findings.get(key)) and started < known[0]:
            return known[1]
        finding, now = find(argument), time.monotonic()
        if len(self._findings) >= _MAX_FINDINGS:
            self._findings.clear()
        self._findings[key] = now + min(_REUSE_TIMES * (now - started), _MAX_REUSE_SECONDS), finding
        return finding


def _are_on_disk(blobs: Iterable[RemoteBlob]) -> bool:
    return all(blob.is_on_disk() for blob in {it.source.key: it for it in blobs}.values())
