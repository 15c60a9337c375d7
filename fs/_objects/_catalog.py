"""What a store holds, no staler than allowed: files, folders, listings and absence."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from ...cache._base import Workers, in_flight, raise_if_abandoned, shielded
from ...cache._blocks import TieredCache
from ...cache._counting import Waiting
from ...cache._records import Answer, Freshness, OfflineError, Record, Records
from ...cache._settings import CacheConfig, for_listing, override, patience_of
from ...cache._tuning import Recorder
from .._stores import FOLDER, FolderPath, Listing, ObjectInfo, Target, backend_for
from .._stores.transport import HiddenError, Patience, missing_error, note_answer, with_retries
from ._neighbours import CROWD, Neighbours, Page
from ._recall import ABSENT, MAX_RECORDED_DEPTH, Recall, search_kind

Item = TypeVar("Item")
Result = TypeVar("Result")

_nesting = threading.local()


def entry_in(record: Record) -> ObjectInfo | None:
    return ObjectInfo(*record.value) if record.value else None


class Catalog:
    """Answers questions about one store from its records, and asks it when those are too old."""

    def __init__(self, spec: Target, config: CacheConfig) -> None:
        self.cache = TieredCache.shared(config)
        self.backend = backend_for(spec, self.cache.stats)
        if self.backend.is_offline:
            config = override(config, {"offline": True})
        self.spec, self.config = spec, config
        self._records = self.records = self._records_to_go_by()
        self.recorder = Recorder.of(config)
        self._freshness = Freshness(self._records, config, self.cache.stats)
        self._freshness_under_prefixes: dict[CacheConfig, Freshness] = {}
        self.recall = Recall(self.backend, self._records, self.config_for, self.is_fresh)
        self._askers: dict[int, Workers] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # With the options that the backend settled on, such as an endpoint from a variable.
        return type(self), (self.spec._replace(options=self.backend.options), self.config)

    def _records_to_go_by(self) -> Records:
        return self.cache.records

    def config_for(self, path: str) -> CacheConfig:
        """The settings with the tables of the path's prefixes applied."""
        config = self.config
        return config.for_url(self.backend.describe(path)) if config.prefix else config

    def concurrently(self, call: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        if len(items) < 2:
            return list(map(call, items))
        # A pool for each depth, or calls that make calls of their own could fill it and wait.
        depth = getattr(_nesting, "depth", 0)
        askers = self._askers.setdefault(depth, Workers(self.config.concurrency))

        def nested(item: Item) -> Result:
            _nesting.depth = depth + 1
            return call(item)

        return list(askers.map(nested, items))

    def store_of(self, path: str) -> str:
        return self.recall.topic("stat", path).host

    def patiently(self, path: str, call: Callable[[], Result]) -> Result:
        """A call to the path's store, repeated after faults and through an outage."""
        store = self.store_of(path)
        patience = Patience(store, patience_of(self.config_for(path)))
        while True:
            try:
                result = self._attempt(call)
            except ConnectionError as error:
                patience.wait_out(error)
            else:
                note_answer(store)
                return result

    @shielded
    def _attempt(self, call: Callable[[], Result]) -> Result:
        raise_if_abandoned()
        with in_flight(self.config.concurrency):
            return with_retries(call, self.cache.stats)

    def pin(self, path: str, *, as_of: float | None = None) -> str:
        """The path at the commit that its branch points to, on stores that have commits."""
        if not (branch := self.backend.branch_of(path)):
            return path

        def ask() -> Answer:
            commit = self.backend.commit_of(branch)
            return Answer(commit, commit)

        return self.backend.at_commit(path, self._answer("commit", branch, ask, as_of=as_of).value)

    def stat(self, path: str, *, as_of: float | None = None) -> Record:
        """The record for a pinned path. Its value is an entry, or None for no such file."""
        if self.backend.is_immutable(path):  # one listing answers for all its neighbours too
            folder, _ = self.backend.split(path)
            if self.backend.is_immutable(folder) and not self.recall.stat(path):
                self._listing("ls", folder, partial(self.backend.ls, folder))
        ask = partial(self._ask_about_file, path, alone=as_of is not None)
        recall = partial(self.recall.stat, path)
        record = self._answer("stat", path, ask, as_of=as_of, recall=recall)
        is_ambiguous = isinstance(path, FolderPath) and (it := entry_in(record)) and it.is_file
        if is_ambiguous and self._folder(path, as_of):
            return record._replace(value=FOLDER, version=FOLDER.token)
        return record

    def entry(self, path: str, *, as_of: float | None = None) -> ObjectInfo:
        """The file or folder at a pinned path."""
        entry = entry_in(self.stat(path, as_of=as_of))
        if not entry and not self.backend.stats_find_folders:
            entry = self._folder(path, as_of)
        if not entry:
            raise missing_error(self.backend.describe(path))
        return entry

    def ls(self, path: str, *, as_of: float | None = None) -> Listing:
        return self._list("ls", path, as_of, self.backend.ls)

    def find(
        self, path: str, maxdepth: int | None, *, stem: str = "", as_of: float | None = None
    ) -> Listing:
        """Everything under the path, folders included, or at least what starts with `stem`."""
        depth = maxdepth if maxdepth and maxdepth <= MAX_RECORDED_DEPTH else None
        pinned = self.pin(path)
        stem = stem if self.backend.lists_deeply and path.strip("/") else ""
        for wider in dict.fromkeys([(None, ""), (depth, "")]) if as_of is None else ():
            known = self.recall.own(search_kind(*wider), pinned)
            is_fallback = wider[0] == depth and self.config_for(path).stale_on_error
            if known and (is_fallback or self._serves("find", path, known)):
                depth, stem = wider
                break
        self.recall.note_search(kind := search_kind(depth, stem), pinned)
        try:
            found = self._list(kind, path, as_of, partial(self._search, depth=depth, stem=stem))
        except HiddenError:
            raise
        except FileNotFoundError:
            return {}
        deepest = path.rstrip("/").count("/") + (maxdepth or 2**16) - (not path)
        return {name: it for name, it in found.items() if name.rstrip("/").count("/") <= deepest}

    def _search(self, path: str, *, depth: int | None, stem: str) -> Listing:
        scan = self.backend.scan(path, stem=stem, deep=depth != 1) if stem else None
        return scan.entries if scan else self.backend.find(path, depth)

    def together(self, paths: Iterable[str]) -> dict[str, Record]:
        """Records of pinned paths whose versions were all current at one moment."""
        paths = list(dict.fromkeys(paths))
        known = self.recall.stats(paths)
        records = {path: record for path, record in known.items() if record}
        if all(map(self.backend.is_immutable, paths)):
            return {path: self.stat(path) for path in paths}
        complete = len(records) == len(paths) and all(map(self.is_fresh, paths, records.values()))
        if complete and _overlap(list(records.values())):
            for path, record in records.items():
                self._note_question("stat", path, record)
            return records
        outcomes = self.concurrently(partial(self._try_stat, as_of=time.time()), paths)
        records = {
            path: it for path, it in zip(paths, outcomes, strict=True) if isinstance(it, Record)
        }
        # S3 refuses, rather than denies the existence of, a missing key that we may not list.
        # And offline, a name that was never asked about is one that the model did without.
        failures = [outcome for outcome in outcomes if isinstance(outcome, OSError)]
        if failures and not any(record.value for record in records.values()):
            raise failures[0]
        self._require_one_generation(records)
        return records

    def each(self, paths: Sequence[str]) -> list[Record]:
        """Records of many pinned paths, with as few requests as will do."""
        records = self.recall.stats(paths)
        unknown = [path for path, it in records.items() if not (it and self.is_fresh(path, it))]
        started = time.time()
        if self.backend.lists_versions:
            folders = Counter(self.backend.split(path)[0] for path in unknown)
            self.concurrently(self._try_ls, [name for name, n in folders.items() if n >= CROWD])
            records |= self.recall.stats(unknown)
            unknown = [
                path for path in unknown if not (it := records[path]) or it.confirmed < started
            ]
        confirmed = self.confirm_by_listing({path: records[path] for path in unknown})
        unknown = [path for path in unknown if path not in confirmed]
        records |= confirmed
        records |= zip(unknown, self.concurrently(self.stat, unknown), strict=True)
        return [record for path in paths if (record := records[path])]

    def confirm_by_listing(self, known: Mapping[str, Record | None]) -> dict[str, Record]:
        """New records for those of the paths that lie close enough together."""
        if len(known) < CROWD or not self.backend.lists_versions:
            return {}
        confirmed: dict[str, Record] = {}
        with Waiting(self.cache.stats):
            for page, paths in self._neighbours.pages_for(filter(self.may_ask, known)):
                note_answer(self.store_of(page.folder))
                answers = [(path, known[path], _answer_in(page, path)) for path in paths]
                confirmed |= zip(paths, self.accept(answers), strict=True)
        return confirmed

    def accept(self, answers: Sequence[tuple[str, Record | None, Answer]]) -> list[Record]:
        """Record what a listing or a download showed of files, beside what was known of them."""
        topic = partial(self.recall.topic, "stat")
        records = self._freshness.accept((topic(path), known, it) for path, known, it in answers)
        for (path, _, _), record in zip(answers, records, strict=True):
            self._note_question("stat", path, record)
        return records

    def invalidate(self, path: str | None, *, below: bool = True) -> None:
        """Forget the path, what lies below it, and the listings that showed it."""
        self.recall.forget(path or "", below=below)

    def may_ask(self, path: str) -> bool:
        if not ((config := self.config_for(path)).offline or config.stale_on_error):
            return True
        return self._freshness_for("stat", path).may_ask(self.recall.topic("stat", path))

    def _freshness_for(self, kind: str, path: str) -> Freshness:
        if not self.config.prefix:
            return self._freshness
        url, known = self.backend.describe(path), self._freshness_under_prefixes
        config = self.config.for_url(url) if kind == "stat" else for_listing(self.config, url)
        if config not in known:
            known.setdefault(config, Freshness(self._records, config, self.cache.stats))
        return known[config]

    def is_fresh(self, path: str, record: Record) -> bool:
        return self._freshness_for("stat", path).is_usable(record)

    def _serves(self, kind: str, path: str, listing: Record) -> bool:
        return self.config_for(path).offline or self._freshness_for(kind, path).is_usable(listing)

    def _note_question(self, kind: str, path: str, record: Record, asked_at: float = 0) -> None:
        if self.recorder and not self.backend.is_immutable(path):
            seconds = time.time() - asked_at if 0 < asked_at <= record.confirmed else 0
            self.recorder.question(self.recall.topic(kind, path), record.version, seconds=seconds)

    def _answer(self, kind: str, path: str, ask: Callable[[], Answer], **options: Any) -> Record:
        asked_at = time.time()
        try:
            record = self._freshness_for(kind, path).answer(
                self.recall.topic(kind, path),
                partial(self.patiently, path, ask),
                url=self.backend.describe(path),
                immutable=self.backend.is_immutable(path),
                **options,
            )
        except (PermissionError, HiddenError):
            self.invalidate(path, below=False)  # or an outage would bring it back from a listing
            raise
        self._note_question(kind, path, record, asked_at)
        return record

    def _folder(self, path: str, as_of: float | None) -> ObjectInfo | None:
        for kind in ("ls", "find") if as_of is None else ():
            listing = self.recall.listing(kind, path)
            if listing and self._serves(kind, path, listing):
                return FOLDER if listing.value is not None else None
        ask = partial(_ask_about, self.backend.stat_folder, path)
        return entry_in(self._answer("folder", path, ask, as_of=as_of))

    def _list(
        self, kind: str, path: str, as_of: float | None, lister: Callable[[str], Listing]
    ) -> Listing:
        pinned = self.pin(path, as_of=as_of)
        names = self._listing(kind, pinned, partial(lister, pinned), as_of=as_of).value
        if (
            not names
            and self.backend.is_immutable(pinned)
            and (entry := self.entry(pinned)).is_file
        ):
            return {path: entry}
        if names is None:
            raise missing_error(self.backend.describe(path))
        base = path.rstrip("/")
        return {
            name[1:] if name.startswith("=") else base + name: ObjectInfo(*entry)
            for name, entry in names.items()
        }

    def _listing(
        self, kind: str, path: str, lister: Callable[[], Listing], *, as_of: float | None = None
    ) -> Record:
        """Names are kept relative to the path, or after "=" where they lie outside it."""

        def ask() -> Answer:
            try:
                found = lister()
            except HiddenError:
                raise
            except FileNotFoundError:
                return Answer(None)
            base, names = path.rstrip("/"), dict[str, ObjectInfo]()
            for name, entry in found.items():
                inside = name == base or name.startswith(f"{base}/")
                names[name[len(base) :] if inside else f"={name}"] = entry
            return Answer(names, persist=all(map(self.backend.is_public, names)))

        recall = partial(self.recall.listing, kind, path)
        return self._answer(kind, path, ask, as_of=as_of, recall=recall)

    def _ask_about_file(self, path: str, *, alone: bool) -> Answer:
        freshness = self._freshness_for("stat", path)
        may_share = self.backend.lists_versions and self.config_for(path).max_staleness
        # Only to renew a record, since another process's write through us removes just that.
        if may_share and not alone and (known := self.recall.stat(path)):
            page = self._neighbours.page_for(path, freshness.is_recent)
            if page and (answer := _answer_in(page, path)).version == known.version:
                return answer
        return _ask_about(self.backend.stat, path)

    @property
    def _neighbours(self) -> Neighbours:
        return Neighbours.of(self.backend, self.config.concurrency)

    def _try_ls(self, folder: str) -> None:
        with suppress(PermissionError, OfflineError):  # the files may be readable all the same
            self.ls(folder)

    def _try_stat(self, path: str, *, as_of: float) -> Record | OSError:
        try:
            return self.stat(path, as_of=as_of)
        except (PermissionError, OfflineError) as error:
            return error

    def _require_one_generation(self, records: dict[str, Record]) -> None:
        """Without the store we cannot confirm, but we can refuse what is known to be mixed."""
        oldest = min((record.confirmed for record in records.values()), default=0.0)
        for path, record in records.items():
            if record.replaced and record.since > oldest:
                raise OfflineError(
                    f"{self.backend.describe(path)} changed after the files beside it were cached, "
                    "and the store cannot be asked about them; open them once while online"
                )


def _ask_about(stat: Callable[[str], ObjectInfo], path: str) -> Answer:
    try:
        entry = stat(path)
    except HiddenError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        return Answer(None, ABSENT)
    return Answer(entry, entry.token)


def _answer_in(page: Page, path: str) -> Answer:
    entry = page.file_at(path)
    return Answer(entry, entry.token if entry else ABSENT, asked_at=page.asked_at)


def _overlap(records: Sequence[Record]) -> bool:
    return not records or max(it.since for it in records) <= min(it.confirmed for it in records)
