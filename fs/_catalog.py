"""What a store holds, no staler than allowed: files, folders, listings and absence."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, TypeVar

from ..cache._blocks import Blocks
from ..cache._config import CacheConfig
from ..cache._freshness import Answer, Freshness, OfflineError
from ..cache._records import Record, Topic
from ..cache._workers import Workers
from ._backends import backend_for
from ._backends._base import Listing, Target
from ._entries import FOLDER, Entry
from ._errors import missing_error
from ._retries import with_retries

_ABSENT = "absent"
_CROWD = 16  # from this many files in one folder, listing it is cheaper than asking for each
_KINDS = ("stat", "folder", "ls", "find", "commit")
_MAX_RECORDED_DEPTH = 4  # deeper searches are answered from one of unlimited depth

Item = TypeVar("Item")
Result = TypeVar("Result")


def entry_in(record: Record) -> Entry | None:
    return Entry(*record.value) if record.value else None


class Catalog:
    def __init__(self, spec: Target, config: CacheConfig) -> None:
        self._spec, self.config = spec, config
        self.blocks = Blocks.shared(config)
        self.backend = backend_for(spec, self.blocks.stats)
        self._records = self.blocks.records
        self._freshness = Freshness(self._records, config, self.blocks.stats)

    def __reduce__(self) -> tuple[Any, ...]:
        # With the options that the backend settled on, such as an endpoint from a variable.
        return Catalog, (self._spec._replace(options=self.backend.options), self.config)

    @cached_property
    def _askers(self) -> Workers:
        return Workers(self.config.concurrency)

    def concurrently(self, call: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return list(self._askers.map(call, items) if len(items) > 1 else map(call, items))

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
            if self.backend.is_immutable(folder) and not self._recall_stat(path):
                self._listing("ls", folder, partial(self.backend.ls, folder))
        ask = partial(_ask_about, self.backend.stat, path)
        return self._answer("stat", path, ask, as_of=as_of, recall=partial(self._recall_stat, path))

    def entry(self, path: str, *, as_of: float | None = None) -> Entry:
        """The file or folder at a pinned path."""
        entry = entry_in(self.stat(path, as_of=as_of))
        if not entry and not self.backend.stats_find_folders:
            entry = self._folder(path, as_of)
        if not entry:
            raise missing_error(self.backend.describe(path))
        return entry

    def ls(self, path: str, *, as_of: float | None = None) -> Listing:
        return self._list("ls", path, as_of, self.backend.ls)

    def find(self, path: str, maxdepth: int | None, *, as_of: float | None = None) -> Listing:
        """Everything under the path, folders included."""
        depth = maxdepth if maxdepth and maxdepth <= _MAX_RECORDED_DEPTH else None
        whole = self._records.get(self._topic("find", self.pin(path)))
        if whole and as_of is None and (self.config.offline or self._freshness.is_usable(whole)):
            depth = None
        try:
            kind = f"find{depth or ''}"
            found = self._list(kind, path, as_of, lambda at: self.backend.find(at, depth))
        except FileNotFoundError:
            return {}
        deepest = path.rstrip("/").count("/") + (maxdepth or 2**16) - (not path)
        return {name: it for name, it in found.items() if name.rstrip("/").count("/") <= deepest}

    def together(self, paths: Iterable[str]) -> dict[str, Record]:
        """Records of pinned paths whose versions were all current at one moment."""
        paths = list(dict.fromkeys(paths))
        known = {path: self._recall_stat(path) for path in paths}
        records = {path: record for path, record in known.items() if record}
        if all(map(self.backend.is_immutable, paths)):
            return {path: self.stat(path) for path in paths}
        complete = len(records) == len(paths) and all(
            map(self._freshness.is_usable, records.values())
        )
        if complete and _overlap(list(records.values())):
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
        records = {path: self._recall_stat(path) for path in paths}
        unknown = [
            path for path, it in records.items() if not (it and self._freshness.is_usable(it))
        ]
        started = time.time()
        if self.backend.lists_versions:
            folders = Counter(self.backend.split(path)[0] for path in unknown)
            self.concurrently(self._try_ls, [name for name, n in folders.items() if n >= _CROWD])
            records |= {path: self._recall_stat(path) for path in unknown}
            unknown = [
                path for path in unknown if not (it := records[path]) or it.confirmed < started
            ]
        records |= zip(unknown, self.concurrently(self.stat, unknown), strict=True)
        return [record for path in paths if (record := records[path])]

    def invalidate(self, path: str | None, *, below: bool = True) -> None:
        """Forget the path, what lies below it, and the listings that showed it."""
        subject = self.backend.subject(path or "")
        subjects = [subject[:at] for at, letter in enumerate(subject) if letter == "/"]
        subjects = [
            name for name in [*subjects, subject] if len(name) >= len(self.backend.subject(""))
        ]
        kinds = [*_KINDS, *(f"find{depth}" for depth in range(1, _MAX_RECORDED_DEPTH + 1))]
        topics = [Topic(kind, name) for name in subjects for kind in kinds]
        self._records.forget(topics, under=f"{subject}/" if below else None)

    def _topic(self, kind: str, path: str) -> Topic:
        return Topic(kind, self.backend.subject(path))

    def _answer(self, kind: str, path: str, ask: Callable[[], Answer], **options: Any) -> Record:
        return self._freshness.answer(
            self._topic(kind, path),
            partial(with_retries, ask, self.blocks.stats),
            url=self.backend.describe(path),
            immutable=self.backend.is_immutable(path),
            **options,
        )

    def _recall_stat(self, path: str) -> Record | None:
        """The path's own record or its folder's listing, whichever is later."""
        own = self._records.get(self._topic("stat", path))
        folder, name = self.backend.split(path)
        if not self.backend.lists_versions or not folder:
            return own
        listing = self._records.get(self._topic("ls", folder))
        if not listing or (own and own.confirmed >= listing.confirmed):
            return own
        found = listing.value and (listing.value.get(f"/{name}") or listing.value.get(f"/{name}/"))
        token = Entry(*found).token if found else _ABSENT
        if own and token is not None and own.version == token:
            return own._replace(confirmed=listing.confirmed)
        return Record(found or None, token, listing.confirmed, listing.confirmed, bool(own))

    def _folder(self, path: str, as_of: float | None) -> Entry | None:
        for kind in ("ls", "find") if as_of is None else ():
            listing = self._records.get(self._topic(kind, path))
            if (
                listing
                and listing.value
                and (self.config.offline or self._freshness.is_usable(listing))
            ):
                return FOLDER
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
            name[1:] if name.startswith("=") else base + name: Entry(*entry)
            for name, entry in names.items()
        }

    def _listing(
        self, kind: str, path: str, lister: Callable[[], Listing], *, as_of: float | None = None
    ) -> Record:
        """Names are kept relative to the path, or after "=" where they lie outside it."""

        def ask() -> Answer:
            try:
                found = lister()
            except FileNotFoundError:
                return Answer(None)
            base, names = path.rstrip("/"), dict[str, Entry]()
            for name, entry in found.items():
                inside = name == base or name.startswith(f"{base}/")
                names[name[len(base) :] if inside else f"={name}"] = entry
            return Answer(names, persist=all(map(self.backend.is_public, names)))

        return self._answer(kind, path, ask, as_of=as_of)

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


def _ask_about(stat: Callable[[str], Entry], path: str) -> Answer:
    try:
        entry = stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return Answer(None, _ABSENT)
    return Answer(entry, entry.token)


def _overlap(records: Sequence[Record]) -> bool:
    return not records or max(it.since for it in records) <= min(it.confirmed for it in records)
