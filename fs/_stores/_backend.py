"""The general path, safe for any fsspec filesystem. Other backends refine it for their store."""

import hashlib
import inspect
import io
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from fsspec import AbstractFileSystem

from ...cache._base import ForkSafeLock, digest, on_first_use, start_afresh_after_forks
from ...cache._blocks import RangeIgnoredError
from ...cache._counting import CacheStats
from ._info import FOLDER, ObjectInfo
from ._table import CLIENTS, client_class, kind_of
from .transport import Hedger, TransientError, changed_error, library_errors, redact, with_retries

if TYPE_CHECKING:
    from .transport import Reply, Transport

_VERSION_FIELDS = (
    *("ETag", "etag", "e_tag", "generation", "blob_id", "sha", "CRC", "md5Hash", "content_hash"),
    *("mtime", "modify", "modified", "modificationTime", "modifiedTime", "updated"),
    *("LastModified", "last_modified", "Last-Modified"),
)
_PROCESS_NONCE = os.urandom(8).hex()

# A child that lets go of an inherited filesystem closes connections that its parent still uses.
_live_targets: "weakref.WeakValueDictionary[int, AbstractFileSystem]" = (
    weakref.WeakValueDictionary()
)
_held_across_forks: list[list[AbstractFileSystem]] = []
os.register_at_fork(
    before=lambda: _held_across_forks.append(list(_live_targets.values())),
    after_in_parent=lambda: _held_across_forks.pop(),
)

Listing = dict[str, ObjectInfo]  # by full path


class Target(NamedTuple):
    """How to reach a store: a protocol with options, or the user's own filesystem."""

    protocol: str
    options: Mapping[str, Any]
    instance: AbstractFileSystem | None = None


class Body(NamedTuple):
    """A reply's bytes. `read(n)` gives at most n, and nothing only at the end."""

    read: Callable[[int], bytes]
    close: Callable[[], None]
    pinned: bool  # known to be the version asked for; otherwise it is rechecked afterwards
    is_one_reply: bool = True  # and so of one version, which one check can vouch for

    @classmethod
    def of(cls, data: bytes, *, pinned: bool) -> "Body":
        buffer = io.BytesIO(data)
        return cls(buffer.read, buffer.close, pinned)


class Request(NamedTuple):
    """A request that is addressed and signed, but not yet sent. It lasts a few minutes."""

    method: str
    url: str  # may hold a signature
    headers: Mapping[str, str]
    transport: "Transport"
    name: str  # stands for the URL in errors
    follow: bool = True  # redirects
    decode: bool = False  # a Content-Encoding
    body: bytes | None = None

    def __repr__(self) -> str:
        return f"Request({self.method} {self.name})"

    def send(self) -> "Reply":
        method, url, headers, transport, name, follow, decode, body = self
        return transport.request(
            method, url, headers, name=name, follow=follow, decode=decode, body=body
        )


class Scan(NamedTuple):
    """Part of a folder's listing."""

    entries: Listing
    last: str | None  # no name up to this one is left; None if none at all is


class Backend:
    """One store with one set of options: names its objects, asks about them and opens them."""

    lists_versions = False  # whether a folder's listing answers for each path in it
    lists_deeply = False  # whether one listing gives everything under a folder
    has_own_retries = False  # retries multiply, so we add none to a client that brings them
    stats_find_folders = True  # whether `stat` tells a folder from nothing

    def __init__(self, spec: Target, stats: CacheStats) -> None:
        self.spec, self.stats, self.hedger = spec, stats, Hedger(stats)
        self.protocol, self.options = spec.protocol, dict(spec.options)
        self._building = ForkSafeLock()
        self._turn = nullcontext() if kind_of(spec.protocol).is_thread_safe else ForkSafeLock()
        self._target: AbstractFileSystem | None = None
        self._made_in = os.getpid()
        start_afresh_after_forks(self)
        if spec.instance is not None:
            _live_targets[id(spec.instance)] = spec.instance

    def start_afresh(self) -> None:
        self._target = None

    def named_options(self) -> dict[str, Any]:
        """The options, with those that the user's own filesystem was given by position."""
        given = self.spec.instance
        if given is None or not given.storage_args:
            return self.options
        maker = next(it for it in type(given).__mro__[::-1] if it.__name__ in CLIENTS)
        names = list(inspect.signature(maker.__init__).parameters)[1:]
        return dict(zip(names, given.storage_args, strict=False)) | self.options

    def drop_target(self) -> None:
        """The next use builds a client anew, which finds renewed credentials."""
        self._target = None

    # Names. None of these may contact the store.

    @on_first_use
    def target_class(self) -> type[AbstractFileSystem]:
        if self.spec.instance is not None:
            return type(self.spec.instance)
        return client_class(self.protocol)

    @property
    def root_marker(self) -> str:
        return self.target_class.root_marker

    def strip(self, url: str) -> str:
        namer = self.target_class if self.spec.instance is None else self.spec.instance
        return str(namer._strip_protocol(url))

    def url(self, path: str) -> str:
        return f"{self.protocol}://{path}"

    def describe(self, path: str) -> str:
        return redact(self.url(path))

    def join(self, folder: str, name: str) -> str:
        return f"{folder.rstrip('/')}/{name}" if folder else name

    def split(self, path: str) -> tuple[str, str]:
        folder, _, name = path.rstrip("/").rpartition("/")
        return folder or self.root_marker, name

    def is_top(self, path: str) -> bool:
        """Whether it is a folder with nothing beside it that can be asked for."""
        return False

    def name_within(self, folder: str, path: str) -> str | None:
        """The name that `join` would make the path from. None for what is no file in the folder."""
        prefix = self.join(folder, "")
        return path[len(prefix) :] if path.startswith(prefix) and path[-1] != "/" else None

    def is_pattern(self, path: str) -> bool:
        return any(letter in path for letter in "*?[")

    @on_first_use
    def root(self) -> str:
        """Names the store. Any option may select content, even a token, so all go into it."""
        given = self.spec.instance
        return f"{self.protocol}://{secret_digest(self.options if given is None else given)}"

    def subject(self, path: str) -> str:
        """What records about the path are filed under. A folder's is a prefix of its files'."""
        return f"{self.root}/{path.strip('/')}".rstrip("/")

    def identity(self, path: str) -> str:
        return self.subject(path)

    def subjects_showing(self, path: str) -> list[str]:
        """The path's subject and those of its folders, whose listings show it."""
        subject, shortest = self.subject(path), len(self.subject(""))
        cuts = [at for at, letter in enumerate(subject) if letter == "/" and at >= shortest]
        return [*(subject[:at] for at in cuts), subject]

    def prefixes_below(self, path: str) -> list[str]:
        """How the subjects of all that lies under the path begin."""
        return [f"{self.subject(path)}/"]

    def note_edit(self, path: str) -> None:
        """The file was changed in place through us, which not every store's version shows."""

    def may_be_index(self, path: str, entry: ObjectInfo) -> bool:
        """Whether what looks like a file may be a page that lists a folder."""
        return False

    def is_listed(self, path: str) -> bool:
        """Whether its folder's listing would show the path. One that names a version is not."""
        return True

    def at_version(self, path: str, keyword: str, version: object) -> str | None:
        """The path of the version that a keyword of the client names, if a path can name it."""
        return None

    def is_public(self, name: str) -> bool:
        """Whether a listed name may be written to the cache folder."""
        return True

    def branch_of(self, path: str) -> str | None:
        """For stores with commits: the movable reference that the path goes through."""
        return None

    def at_commit(self, path: str, commit: str) -> str:
        raise NotImplementedError

    def is_immutable(self, path: str) -> bool:
        return False

    @property
    def is_offline(self) -> bool:
        """Whether the store's own settings forbid contacting it."""
        return False

    # The store's client.

    @property
    def target(self) -> AbstractFileSystem:
        """The filesystem with the user's options, made anew in each process."""
        with self._building:
            if self._target is None:
                given = self.spec.instance
                self._target = given if given and self._can_use(given) else self.build_target()
            return self._target

    @property
    def deferring_target(self) -> AbstractFileSystem:
        """A target on which a file opened with `autocommit=False` waits for its commit."""
        return self.target

    def _can_use(self, given: AbstractFileSystem) -> bool:
        if given.async_impl:
            return not getattr(given, "asynchronous", False) and given._pid == os.getpid()
        return kind_of(self.protocol).is_thread_safe or self._made_in == os.getpid()

    def build_target(self, **changes: Any) -> AbstractFileSystem:
        options = {**self.options, **changes, "skip_instance_cache": True}
        if options.pop("asynchronous", None):
            options.pop("loop", None)
        given = self.spec.instance
        target = self.target_class(*(() if given is None else given.storage_args), **options)
        _live_targets[id(target)] = target
        return target

    @contextmanager
    def calling(self, path: str) -> Iterator[None]:
        """Around one request that the client makes for us."""
        self.stats.requests += 1
        with library_errors(self.describe(path), retried=self.has_own_retries), self._turn:
            yield

    # Questions. Each bypasses the client's own caches.

    def version_of(self, info: Mapping[str, Any]) -> str | None:
        found = [(name, str(info[name])) for name in _VERSION_FIELDS if info.get(name)]
        return digest(found) if found else None

    def entry_of(self, info: Mapping[str, Any]) -> ObjectInfo:
        return ObjectInfo.of(info, self.version_of(info))

    def commit_of(self, branch: str) -> str:
        raise NotImplementedError

    def stat(self, path: str) -> ObjectInfo:
        with self.calling(path):
            self.target.invalidate_cache()
            info = self.target.info(path)
        return self.entry_of(info)

    def stat_folder(self, path: str) -> ObjectInfo:
        """Only for backends whose `stat` finds no folders."""
        raise NotImplementedError

    def lister(self) -> AbstractFileSystem:
        self.target.invalidate_cache()
        return self.target

    def ls(self, path: str) -> Listing:
        with self.calling(path):
            infos = self.lister().ls(path, detail=True)
        return {info["name"]: self.entry_of(info) for info in infos}

    def scan(
        self,
        folder: str,
        *,
        stem: str = "",
        after: str = "",
        deep: bool = False,
        max_pages: int | None = None,
    ) -> Scan | None:
        """The entries whose names within the folder start with `stem` and sort after `after`.

        A folder that does not exist has none. None, at no cost, if the store cannot list that way.
        """
        return None

    def find(self, path: str, maxdepth: int | None) -> Listing:
        if maxdepth or not self.lists_deeply:
            return self._walk(path, maxdepth)
        with self.calling(path):
            found: Any = self.lister().find(path, withdirs=True, detail=True)
        if not (isinstance(found, dict) and found and all(found.values())):  # a file, or nothing
            return self._walk(path, None)
        return {name: self.entry_of(info) for name, info in found.items()}

    def _walk(self, path: str, maxdepth: int | None) -> Listing:
        """fsspec's own leaves out a folder that fails to list, so an outage passes for absence."""
        top = self.ls(path)
        if not top and self.stats_find_folders:
            return {path: self.stat(path)}
        if len(top) == 1 and path in top:
            return top
        return self.walk_from(path, top, maxdepth)

    def walk_from(self, path: str, top: Listing, maxdepth: int | None) -> Listing:
        """Everything under a folder, given the folder's own listing."""
        found, level, depth = {path: FOLDER} if path else {}, top, 1
        while level:
            folders = [name for name, it in level.items() if not it.is_file and name not in found]
            found, level = found | level, {}
            for folder in folders if depth != maxdepth else ():
                with suppress(FileNotFoundError, PermissionError):
                    level |= with_retries(partial(self.ls, folder), self.stats)
            depth += 1
        return found

    # Bytes.

    def get_request(
        self, path: str, entry: ObjectInfo | None, start: int, stop: int | None
    ) -> Request | None:
        """A GET of the entry's version, or of the current one. None if it takes the fsspec client.

        After any status but 200 and 206, turn to `stat` and `open`, which can tell and mend more.
        """
        return None

    def info_from(self, path: str, status: int, headers: Mapping[str, str]) -> ObjectInfo | None:
        """What `stat` would say, from the reply to a `get_request`. None if that does not tell."""
        return None

    def body_from(
        self, path: str, entry: ObjectInfo, start: int, stop: int | None, reply: "Reply"
    ) -> Body:
        """The reply to a `get_request`, checked to be the part and the version that was wanted."""
        raise NotImplementedError

    @property
    def holds_replies(self) -> bool:
        """Whether `open` has all of a range in memory, rather than a stream of it."""
        return True

    def open(self, path: str, entry: ObjectInfo, start: int, stop: int | None) -> Body:
        """Bytes `start` to `stop`, which lie inside the object. No `stop` means all of it."""
        with self.calling(path):
            try:
                if stop is None:
                    return self._stream(path)
                data = self.target.cat_file(path, start=start, end=stop)
            except FileNotFoundError:
                raise changed_error(self.describe(path)) from None
        return self.checked(path, entry, data, start, stop, pinned=False)

    def checked(
        self, path: str, entry: ObjectInfo, data: Any, start: int, stop: int, *, pinned: bool
    ) -> Body:
        if len(data) == stop - start:
            return Body.of(data, pinned=pinned)
        self.stats.bytes_fetched += len(data)
        if self.stat(path).token != entry.token:
            raise changed_error(self.describe(path))
        if len(data) == entry.size:
            raise RangeIgnoredError(self.describe(path))
        raise TransientError(
            f"{self.describe(path)}: the store sent {len(data)} bytes instead of {stop - start}"
        )

    def _stream(self, path: str) -> Body:
        file: Any = self.target.open(path, "rb")

        def read(count: int) -> bytes:
            with library_errors(self.describe(path), retried=self.has_own_retries), self._turn:
                return file.read(count)

        return Body(read, file.close, pinned=False, is_one_reply=False)


def secret_digest(value: object) -> str:
    """Stretched, so that the cache folder is no help in guessing a password."""
    return hashlib.pbkdf2_hmac("sha256", ascii(_comparable(value)).encode(), b"", 20_000, 16).hex()


def process_identity() -> str:
    return f"{_PROCESS_NONCE}-{os.getpid()}"


def _comparable(value: object) -> object:
    """The value in a form that is equal in two processes only if it means the same in both."""
    if isinstance(value, Mapping):
        return sorted((str(name), _comparable(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    if isinstance(value, str | os.PathLike):
        return os.path.abspath(value) if os.path.exists(value) else str(value)
    if value is None or isinstance(value, bytes | int | float):
        return value
    if isinstance(value, AbstractFileSystem):
        kind = f"{type(value).__module__}.{type(value).__qualname__}"
        return kind, _comparable([value.storage_args, value.storage_options])
    return os.urandom(16)  # a live object, which nothing else can be said to equal
