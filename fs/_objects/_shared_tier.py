"""`shared_cache` as a store that the cache's shared tier can use."""

import os
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from urllib.parse import parse_qsl

from fsspec import AbstractFileSystem

from ...cache._base import ForkSafeLock, on_first_use
from ...cache._blocks import TieredCache
from ...cache._counting import CacheStats
from ...cache._settings import main_scheme
from ...cache._shared import FolderStore, SharedCache, SharedStore, Stored
from .._stores import Backend, Target, backend_for

_TIME_FIELDS = ("LastModified", "last_modified", "mtime", "updated", "created")
_TAKEN = ("PreconditionFailed", "ConditionalRequestConflict")
_MAX_CONNECTIONS = 256
_MAX_ERROR_BYTES = 2**16

_tiers: "weakref.WeakKeyDictionary[TieredCache, dict[Path | str, SharedCache]]" = (
    weakref.WeakKeyDictionary()
)
_making = ForkSafeLock()


class _BucketStore:
    """Any store that fsspec can write. Its requests are not counted among the origins'."""

    def __init__(self, url: str) -> None:
        self.place, _, query = url.partition("?")
        self._target = Target(url.partition("://")[0], dict(parse_qsl(query)))
        self._building, self._made_in = ForkSafeLock(), 0
        self._clients: list[AbstractFileSystem] = []  # dropping a parent's would close its sockets

    @on_first_use
    def _backend(self) -> Backend:
        """Made inside a guarded call, so that a missing client costs only a warning."""
        return backend_for(self._target, CacheStats())

    @property
    def _client(self) -> AbstractFileSystem:
        """With enough connections that no claim queues behind uploads, and seems dead."""
        with self._building:
            if self._made_in != os.getpid():
                is_s3 = main_scheme(self._target.protocol) == "s3"
                changes = (
                    {"config_kwargs": {"max_pool_connections": _MAX_CONNECTIONS}} if is_s3 else {}
                )
                self._clients.append(self._backend.build_target(**changes))
                self._made_in = os.getpid()
            return self._clients[-1]

    def set_up(self, *, for_writing: bool) -> None:
        if for_writing or not self._backend.get_request(self._path("any"), None, 0, 1):
            _ = self._client

    def get(self, name: str, limit: int) -> bytes | None:
        path = self._path(name)
        if request := self._backend.get_request(path, None, 0, limit):
            reply = request.send()
            try:
                if reply.status in (200, 206):
                    return _read_up_to(reply.read, limit)
                if reply.status in (404, 416):  # the second is for an empty object
                    _read_up_to(reply.read, _MAX_ERROR_BYTES)  # so that the connection is reused
                    return None if reply.status == 404 else b""
            finally:
                reply.close()
        with suppress(FileNotFoundError):
            return bytes(self._client.cat_file(path, start=0, end=limit))  # pyright: ignore[reportArgumentType]
        return None

    def stamp(self, name: str) -> Hashable | None:
        """Not by reading it: SeaweedFS stalls a read of an object that is deleted meanwhile."""
        with suppress(FileNotFoundError):
            return self._backend.stat(self._path(name)).version or ""
        return None

    def put(self, name: str, data: bytes) -> None:
        self._client.pipe_file(self._path(name), data)

    def create(self, name: str, data: bytes) -> bool:
        try:
            self._client.pipe_file(self._path(name), data, mode="create")
        except OSError as error:
            # S3 answers 409 instead of 412 to the loser of two requests that overlap.
            causes = f"{error} {error.__cause__}"
            if isinstance(error, FileExistsError) or any(it in causes for it in _TAKEN):
                return False
            raise
        return True

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._client.rm_file(self._path(name))

    def list(self, folder: str) -> Iterator[Stored]:
        with suppress(FileNotFoundError):
            for path, entry in self._backend.find(self._path(folder), None).items():
                if entry.is_file:
                    name = path.removeprefix(self._path(""))
                    yield Stored(name, entry.size or 0, _written_at(entry.info(path)))

    def _path(self, name: str) -> str:
        return f"{self._backend.strip(self.place).rstrip('/')}/{name}"


def _read_up_to(read: Callable[[int], bytes], limit: int) -> bytes:
    parts = []
    while limit and (part := read(limit)):
        parts.append(part)
        limit -= len(part)
    return b"".join(parts)


def _written_at(info: dict[str, object]) -> float:
    match next(filter(None, map(info.get, _TIME_FIELDS)), None):
        case datetime() as moment:
            return moment.timestamp()
        case str(text):
            return datetime.fromisoformat(text).timestamp()
        case float(seconds) | int(seconds):
            return seconds
    return time.time()


def shared_store(place: Path | str) -> SharedStore:
    return FolderStore(place) if isinstance(place, Path) else _BucketStore(place)


def shared_tier(place: Path | str, cache: TieredCache, concurrency: int) -> SharedCache:
    """One for all of a process's readers, so that each learns from the others what is down."""
    with _making:
        if not (tier := _tiers.setdefault(cache, {}).get(place)):
            tier = SharedCache(shared_store(place), cache.stats, concurrency=concurrency)
        return _tiers[cache].setdefault(place, tier)
