"""What S3, GCS and Azure share: flat keys, listed in pages, in which folders are only prefixes."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

from ...cache._base import Task, Workers
from ._backend import Backend, Body, Listing, Request, Scan
from ._direct import DirectBackend
from ._info import FOLDER, FolderPath, ObjectInfo
from ._replies import MalformedError, read_page
from .transport import missing_error, with_retries

_HADOOP_MARKER = "_$folder$"

_ahead = Workers(2**10)  # one for each listing that is under way


class Query(NamedTuple):
    """One request for a page of keys."""

    bucket: str
    prefix: str
    deep: bool  # otherwise, keys with a further slash are rolled up into their folder
    after: str = ""
    limit: int | None = None
    cursor: Mapping[str, str] | None = None  # the parameters that lead to a later page


class Page(NamedTuple):
    rows: list[tuple[str, ObjectInfo]]  # by key
    cursor: Mapping[str, str] | None  # None on the last page


class BucketBackend(DirectBackend):
    lists_versions = lists_deeply = has_own_retries = True
    stats_find_folders = False  # that takes a listing, which opening a file has no need of

    @property
    def is_direct(self) -> bool:
        """False where an option can be honoured by the fsspec client alone."""
        raise NotImplementedError

    def address(self, path: str) -> tuple[str, str, str | None]:
        """The bucket, the key, and the version if the path names one."""
        raise NotImplementedError

    def stat_object(self, path: str) -> ObjectInfo:
        raise NotImplementedError

    def entry_in_reply(self, status: int, headers: Mapping[str, str]) -> ObjectInfo:
        raise NotImplementedError

    def page_request(self, query: Query, name: str) -> Request:
        raise NotImplementedError

    def parse_page(self, query: Query, document: bytes) -> Page:
        """Raises MalformedError for a document that is no listing."""
        raise NotImplementedError

    def guess_cursor(self, document: bytes) -> Mapping[str, str] | None:
        """What `parse_page` will probably give as the cursor, if that is quick to see."""
        return None

    def can_scan(self, query: Query) -> bool:
        return self.is_direct

    @property
    def root_marker(self) -> str:
        return ""

    def strip(self, url: str) -> str:
        path = self.without_scheme(url)
        return FolderPath(path) if path and url.endswith("/") else path

    def without_scheme(self, url: str) -> str:
        """As the store's client spells the path."""
        return super().strip(url)

    def is_listed(self, path: str) -> bool:
        return not self.address(path)[2]

    def is_pattern(self, path: str) -> bool:
        bucket, key, _ = self.address(path)
        return super().is_pattern(bucket + key)

    def name_within(self, folder: str, path: str) -> str | None:
        return None if path.endswith(_HADOOP_MARKER) else super().name_within(folder, path)

    @property
    def holds_replies(self) -> bool:
        return not self.is_direct

    def open(self, path: str, entry: ObjectInfo, start: int, stop: int | None) -> Body:
        if not self.is_direct:
            return Backend.open(self, path, entry, start, stop)
        return super().open(path, entry, start, stop)

    def info_from(self, path: str, status: int, headers: Mapping[str, str]) -> ObjectInfo | None:
        entry = self.entry_in_reply(status, headers)
        may_be_marker = entry.size == 0 or path.endswith("/")
        return None if may_be_marker or None in (entry.version, entry.size) else entry

    def stat(self, path: str) -> ObjectInfo:
        if not self.is_direct:
            return super().stat(path)
        _, key, version = self.address(path := path.rstrip("/"))
        if not key:
            raise missing_error(self.describe(path))
        try:
            entry = self.stat_object(path)
        except PermissionError:  # a grant of "team/*" does not cover the key "team"
            if not version and self._shows_children(path):
                return FOLDER
            raise
        # Some tools mark the folder "data/" with an empty key "data".
        is_marker = entry.is_file and entry.size == 0 and not version and self._shows_children(path)
        return FOLDER if is_marker else entry

    def stat_folder(self, path: str) -> ObjectInfo:
        if not path:
            return FOLDER
        if not self.is_direct:
            return self.stat(path)
        if self._has_children(path) or not self.address(path.rstrip("/"))[1]:
            return FOLDER
        raise missing_error(self.describe(path))

    def _shows_children(self, path: str) -> bool:
        with suppress(PermissionError, FileNotFoundError):
            return self._has_children(path)
        return False

    def _has_children(self, path: str) -> bool:
        query = self._query(path, deep=False)._replace(limit=1)
        return any(page.rows for page in self._pages(path, query))

    def ls(self, path: str) -> Listing:
        if not self.is_direct or not path.strip("/"):
            return super().ls(path)
        return self._list(path, deep=False)

    def find(self, path: str, maxdepth: int | None) -> Listing:
        if not self.is_direct or not path.strip("/"):
            return super().find(path, maxdepth)
        path = path.rstrip("/")
        found = self._list(path, deep=not maxdepth)
        if path in found:  # a file
            return found
        if maxdepth and maxdepth > 1:
            # A walk costs a request for each folder, so a few pages of everything may be cheaper.
            folders = sum(not entry.is_file for entry in found.values())
            everything = self.scan(path, deep=True, max_pages=folders // 2) if folders > 1 else None
            if not everything or everything.last is not None:
                return self.walk_from(path, found, maxdepth)
            deepest = path.count("/") + maxdepth
            found = {
                name: entry
                for name, entry in everything.entries.items()
                if name.rstrip("/").count("/") <= deepest
            }
        return {path: FOLDER} | found if maxdepth or self.address(path)[1] else found

    def _list(self, path: str, *, deep: bool) -> Listing:
        _, key, version = self.address(path := path.rstrip("/"))
        query = self._query(path, deep=deep)
        pages = () if version else self._pages(path, query, reads_all=True)
        rows = [row for page in pages for row in page.rows]
        if rows or not key:
            return _listing(query, query.prefix, rows)
        try:
            entry = with_retries(partial(self.stat_object, path), self.stats)
        except PermissionError:
            raise missing_error(self.describe(path)) from None
        return {path: entry} if entry.is_file else {}

    def scan(
        self,
        folder: str,
        *,
        stem: str = "",
        after: str = "",
        deep: bool = False,
        max_pages: int | None = None,
    ) -> Scan | None:
        whole = self._query(folder, deep=deep)
        query = whole._replace(prefix=whole.prefix + stem, after=after and whole.prefix + after)
        if not query.bucket or not self.can_scan(query):
            return None
        pages = list(islice(self._pages(folder, query), max_pages))
        rows = [row for page in pages for row in page.rows if row[0] > query.after]
        entries = _listing(query, whole.prefix, rows)
        if pages and pages[-1].cursor is None:
            return Scan(entries, None)
        files = [key for key, entry in rows if entry.is_file]
        if not rows or files != sorted(files):  # as in a directory bucket
            return Scan(entries, after)
        return Scan(entries, self.covered_up_to(max(key for key, _ in rows)[len(whole.prefix) :]))

    def covered_up_to(self, last: str) -> str:
        """The name up to which nothing can be left, once the store has listed `last`."""
        return last

    def _query(self, folder: str, *, deep: bool) -> Query:
        bucket, key, _ = self.address(folder.rstrip("/"))
        return Query(bucket, key and f"{key}/", deep)

    def _pages(self, path: str, query: Query, *, reads_all: bool = False) -> Iterator[Page]:
        """A page that fails is asked for again, so a long listing need not start over.

        With `reads_all`, the next page is on its way while this one is parsed.
        """
        coming: list[tuple[Query, Task[bytes]]] = []

        def read(query: Query) -> Page:
            guessed, task = coming.pop() if coming else (None, None)
            document = task.result() if task and guessed == query else self._document(path, query)
            if reads_all and (cursor := self.guess_cursor(document)):
                following = query._replace(cursor=cursor)
                coming.append((following, _ahead.submit(partial(self._document, path, following))))
            return self._parse(path, query, document)

        while True:
            page = with_retries(partial(read, query), self.stats)
            yield page
            if page.cursor is None:
                return
            if page.cursor == query.cursor:
                raise OSError(f"{self.describe(path)}: the store repeats a page of its listing")
            query = query._replace(cursor=page.cursor)

    def _document(self, path: str, query: Query) -> bytes:
        name = self.describe(path)
        return read_page(self.require(path, partial(self.page_request, query, name)), name)

    def _parse(self, path: str, query: Query, document: bytes) -> Page:
        name = self.describe(path)
        try:
            return self.parse_page(query, document)
        except MalformedError as error:
            raise OSError(
                f"{name}: the store's answer is no listing ({error}); check the endpoint"
            ) from None


def _listing(query: Query, folder: str, rows: list[tuple[str, ObjectInfo]]) -> Listing:
    """The rows by path, with the folders that their keys imply, and without `folder` itself."""
    found: Listing = {}
    folders = set[str]()
    for key, entry in rows:
        if not key.startswith(query.prefix):
            continue
        if entry.is_file:
            found[f"{query.bucket}/{key}"] = entry
        end = key.rfind("/") if entry.is_file else len(key.removesuffix("/"))
        while end > len(folder) and key[:end] not in folders:
            folders.add(key[:end])
            end = key.rfind("/", 0, end)
    for key in folders:
        name = f"{query.bucket}/{key}"
        if name not in found or (found[name].size == 0 and not key.endswith("/")):
            found[name] = FOLDER  # an empty key beside a folder is its marker
    return dict(sorted(found.items()))
