"""Brings whole objects into the cache ahead of their use."""

from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ...cache._base import format_size
from ...cache._blocks import PendingFetch, RunningTotal
from ...cache._records import OfflineError
from ...cache._settings import CacheConfig, ConfigLike, resolve_config
from .._objects import Progress, RemoteBlob, Selection, Url, file_keep
from ._requests import (
    Patterns,
    Report,
    Request,
    Version,
    again_if_changed,
    each,
    requests_for,
)

_MAX_FLIGHTS = 4096


@dataclass(frozen=True, kw_only=True)
class Fetched:
    url: str
    size: int
    version: str


def download(
    blobs: Iterable[RemoteBlob],
    *,
    room_bytes: int,
    wait: bool = True,
    progress: Progress | None = None,
) -> None:
    """Fetch the blobs in order, up to `room_bytes`: any more would only evict the first."""
    stretches: deque[_Stretch] = deque()
    in_flight = 0
    for blob in blobs:
        stop = min(blob.size, room_bytes)
        room_bytes -= stop
        step = blob.block_size * _MAX_FLIGHTS // 4
        for start in range(0, stop, step):
            span = start, min(start + step, stop)
            stretches.append(_Stretch(blob, span, blob.start_fetching(*span, progress)))
            in_flight += stretches[-1].blocks
            while wait and in_flight > _MAX_FLIGHTS:
                in_flight -= _finish_first(stretches).blocks
    while wait and stretches:
        _finish_first(stretches)


@dataclass
class _Stretch:
    blob: RemoteBlob
    span: tuple[int, int]
    fetches: list[PendingFetch]

    def __post_init__(self) -> None:
        self.blocks = len(self.fetches)


def _finish_first(stretches: deque[_Stretch]) -> _Stretch:
    first = stretches[0]
    wait_out, missing = first.blob.source.patience(), len(first.fetches)
    while error := next(filter(None, (fetch.exception() for fetch in first.fetches)), None):
        wait_out(error)
        for stretch in stretches:  # the others have met the same outage
            stretch.fetches = stretch.blob.start_fetching(*stretch.span, None)
        if len(first.fetches) < missing:
            wait_out, missing = first.blob.source.patience(), len(first.fetches)
    return stretches.popleft()


def fetch(
    urls: Sequence[Url],
    *,
    config: ConfigLike = None,
    include: Patterns = None,
    exclude: Patterns = None,
    sha256: Sequence[str] = (),
    progress: Report | None = None,
) -> list[Fetched]:
    """Put files, folders or globs in the cache folder. `sha256` has a digest for each URL."""
    resolved = resolve_config(config, {})
    requests = requests_for(urls, resolved, include=include, exclude=exclude, sha256=sha256)
    return again_if_changed(lambda: _fetch(requests, resolved, progress), requests) if urls else []


def _fetch(requests: list[Request], config: CacheConfig, progress: Report | None) -> list[Fetched]:
    def version_of(request: Request) -> Version:
        selection = request.select()
        blobs = dict(zip(selection.files, _open_for_later(selection), strict=True))
        return request.version(selection, blobs, is_copy=False, progress=progress)

    versions = each(version_of, requests)
    blobs = list({it.source.key: it for one in versions for it in one.blobs.values()}.values())
    _require_room(blobs, config)
    total, stats = sum(blob.size for blob in blobs), blobs[0].cache.stats
    bypasses = stats.bypasses
    download(blobs, room_bytes=total, progress=RunningTotal(total, progress))
    if stats.bypasses == bypasses:  # another reader's failure or close may have cancelled some
        download([blob for blob in blobs if not blob.is_on_disk()], room_bytes=total)
    _require_on_disk(blobs, config)
    for version in versions:
        file_keep(version.catalog, version.keep)
    _require_on_disk(blobs, config)  # the keeps took room too
    return [Fetched(url=blob.url, size=blob.size, version=blob.version) for blob in blobs]


def _require_room(blobs: list[RemoteBlob], config: CacheConfig) -> None:
    """Refuse before the download what would only evict itself."""
    cache, what = blobs[0].cache, blobs[0].url + " and the rest" * (len(blobs) > 1)
    if not cache.disk_bytes or not all(blob.source.config.block_size for blob in blobs):
        raise OSError(f"cannot keep {what} while disk_bytes or block_size is 0; raise them")
    try:
        needed, room = cache.tiers.room_for(blob.source for blob in blobs)
    except OSError as error:
        raise OSError(f"cannot keep {what} in {config.cache_dir}: {error}; check it") from error
    if needed > room.bytes:
        beside = f" beside {format_size(room.in_use)} that is pinned, leased or in use"
        raise OSError(
            f"{what} would take {format_size(needed)}, but the cache has room for "
            f"{format_size(room.bytes)}{beside * bool(room.in_use)}; raise disk_bytes, "
            "free the volume, or fetch less"
        )


def _require_on_disk(blobs: list[RemoteBlob], config: CacheConfig) -> None:
    if lost := next((blob for blob in blobs if not blob.is_on_disk()), None):
        raise OSError(
            f"{lost.url} was read but not kept in {config.cache_dir}; check that the folder "
            "can be written, and that the volume and disk_bytes have room"
        )


def _open_for_later(selection: Selection) -> list[RemoteBlob]:
    """The blobs, opened as later readers will open them, so that those can work offline."""
    if selection.is_single_file:
        return list(selection.blobs().values())
    catalog, paths = selection.catalog, [chosen.path for chosen in selection.files.values()]
    if catalog.backend.lists_versions:
        with suppress(PermissionError, OfflineError):
            catalog.ls(selection.root)  # it also answers for the names that are absent
    records = zip(paths, catalog.each(paths), strict=True)
    return catalog.concurrently(lambda pair: RemoteBlob.of_record(catalog, *pair), list(records))
