"""Brings whole objects into the cache ahead of their use."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ...cache._base import format_size
from ...cache._blocks import PendingFetch, RunningTotal
from ...cache._records import OfflineError
from ...cache._settings import CacheConfig, ConfigLike, for_long_work, resolve_config
from .._objects import (
    Progress,
    RemoteBlob,
    Selection,
    Url,
    chunks_of,
    locate,
    require_files,
    select,
)
from .._stores.transport import ObjectChangedError
from ._local_path import copy_of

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
    sha256: Sequence[str] = (),
    progress: Callable[[int, int], None] | None = None,
) -> list[Fetched]:
    """Put files, folders or globs in the cache folder. `sha256` has a digest for each URL."""
    resolved = resolve_config(config, {})
    with suppress(ObjectChangedError):  # which has voided what we knew, so look again
        return _fetch(urls, resolved, sha256, progress)
    return _fetch(urls, resolved, sha256, progress)


def lease_copies(
    urls: Sequence[Url],
    *,
    seconds: float,
    config: ConfigLike = None,
    sha256: Sequence[str] = (),
    progress: Callable[[int, int], None] | None = None,
) -> list[str]:
    """A local path for each URL, kept from eviction for that long."""
    selections = _select_all(urls, resolve_config(config, {}), sha256)
    tally = RunningTotal(
        sum(it.size for one in selections for it in one.blobs().values()), progress
    )
    return [copy_of(selection, lease=seconds, progress=tally) for selection in selections]


def _fetch(
    urls: Sequence[Url],
    config: CacheConfig,
    digests: Sequence[str],
    progress: Callable[[int, int], None] | None,
) -> list[Fetched]:
    selections = _select_all(urls, config, digests, progress)
    blobs = list({it.source.key: it for one in selections for it in _open_for_later(one)}.values())
    total = sum(blob.size for blob in blobs)
    if total > config.disk_bytes or not config.block_size:
        raise OSError(
            f"{blobs[0].url}{' and the rest' * (len(blobs) > 1)} would take {format_size(total)}, "
            f"but disk_bytes is {format_size(config.disk_bytes)} and block_size is "
            f"{format_size(config.block_size)}; raise them or fetch less"
        )
    download(blobs, room_bytes=total, progress=RunningTotal(total, progress))
    for blob in blobs:
        if not blob.is_on_disk():  # another reader's failure or close may have cancelled some
            download([blob], room_bytes=blob.size)
        if not blob.is_on_disk():
            raise OSError(
                f"{blob.url} was read but not kept in {config.cache_dir}; check that the folder "
                "can be written, and that the volume and disk_bytes have room"
            )
    return [Fetched(url=blob.url, size=blob.size, version=blob.version) for blob in blobs]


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


def _select_all(
    urls: Sequence[Url],
    config: CacheConfig,
    digests: Sequence[str],
    progress: Callable[[int, int], None] | None = None,
) -> list[Selection]:
    if digests and len(digests) != len(urls):
        raise ValueError(f"{len(digests)} digests were given for {len(urls)} URLs; give one each")
    expected = list(map(_parse_digest, digests))
    located = [locate(url, for_long_work(config), None) for url in urls]

    def choose(number: int) -> Selection:
        catalog, path = located[number]
        # A digest names one version, which a recorded answer may predate.
        selection = require_files(select(catalog, path, fresh=bool(expected)), path)
        if expected:
            _check_digest(selection, catalog.backend.describe(path), expected[number], progress)
        return selection

    return located[0][0].concurrently(choose, range(len(urls))) if urls else []


def _parse_digest(text: str) -> str:
    """Takes it as sha256sum prints it too, and with a "sha256:" in front."""
    digest = (text.lower().split() or [""])[0].removeprefix("sha256:")
    if len(digest) != 64 or set(digest) - set("0123456789abcdef"):
        raise ValueError(f"{text!r} is not a SHA-256 digest; give its 64 hexadecimal digits")
    return digest


def _check_digest(
    selection: Selection, url: str, expected: str, progress: Callable[[int, int], None] | None
) -> None:
    if len(selection.files) != 1:
        raise ValueError(f"{url} is {len(selection.files)} files, and a digest is of one; name it")
    (blob,), found = selection.blobs().values(), hashlib.sha256()
    ahead = selection.catalog.cache.prefetch_bytes
    for chunk in chunks_of(blob, ahead_bytes=ahead, progress=RunningTotal(blob.size, progress)):
        found.update(chunk)
    if found.hexdigest() != expected:
        raise OSError(
            f"{blob.url} has SHA-256 {found.hexdigest()}, not {expected}; "
            "check the digest, and who wrote the object"
        )
