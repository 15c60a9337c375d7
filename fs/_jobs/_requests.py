"""What a job was asked for, and the steps that all jobs on whole objects share."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from ...cache._blocks import RunningTotal
from ...cache._settings import CacheConfig, for_long_work
from .._objects import (
    Catalog,
    Choice,
    Keep,
    RemoteBlob,
    Selection,
    Url,
    chunks_of,
    file_keep,
    filed_for,
    keep_of,
    locate,
    offline_view,
    require_files,
    with_own_keep_first,
)
from .._stores.transport import ObjectChangedError

Patterns = str | Sequence[str] | None
Report = Callable[[int, int], None]
Result = TypeVar("Result")


class Version(NamedTuple):
    """The files that a request stands for just now."""

    choice: Choice
    selection: Selection
    blobs: dict[str, RemoteBlob]
    keep: Keep

    @property
    def catalog(self) -> Catalog:
        return self.selection.catalog

    @property
    def size(self) -> int:
        return sum(blob.size for blob in self.blobs.values())


class Request(NamedTuple):
    catalog: Catalog
    choice: Choice
    sha256: str | None = None

    @classmethod
    def of(
        cls,
        url: Url,
        config: CacheConfig,
        *,
        include: Patterns = None,
        exclude: Patterns = None,
        sha256: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> "Request":
        expected = None if sha256 is None else _parse_digest(sha256)
        catalog, path = locate(url, for_long_work(config), storage_options)
        choice = Choice(path, _listed(include, "include"), _listed(exclude, "exclude") or [])
        return cls(with_own_keep_first(catalog, choice), choice, expected)

    def offline(self) -> "Request":
        return self._replace(catalog=with_own_keep_first(offline_view(self.catalog), self.choice))

    def select(self, *, fresh: bool = False) -> Selection:
        # A digest names one version, which a recorded answer may predate.
        selection = self.choice.select(self.catalog, fresh=fresh or bool(self.sha256))
        _, include, exclude = self.choice
        if not selection.files and (include is not None or exclude):
            wanted = [f"matches {include}"] * (include is not None)
            wanted += [f"is left by exclude={exclude}"] * bool(exclude)
            url = self.catalog.backend.describe(self.choice.path)
            raise FileNotFoundError(f"no file in {url} {' and '.join(wanted)}; check both")
        return require_files(selection, self.choice.path)

    def version_for_copy(self, *, fresh: bool = False, progress: Report | None = None) -> Version:
        selection = self.select(fresh=fresh)
        return self.version(selection, selection.blobs(), is_copy=True, progress=progress)

    def version(
        self,
        selection: Selection,
        blobs: dict[str, RemoteBlob],
        *,
        is_copy: bool,
        progress: Report | None,
    ) -> Version:
        keep = keep_of(self.choice, selection, blobs, is_copy=is_copy)
        if self.sha256:
            _check_digest(self.catalog, keep.url, blobs, self.sha256, progress)
        return Version(self.choice, selection, blobs, keep)


def requests_for(
    urls: Sequence[Url],
    config: CacheConfig,
    *,
    include: Patterns,
    exclude: Patterns,
    sha256: Sequence[str],
) -> list[Request]:
    if sha256 and len(sha256) != len(urls):
        raise ValueError(f"{len(sha256)} digests were given for {len(urls)} URLs; give one each")
    return [
        Request.of(url, config, include=include, exclude=exclude, sha256=digest)
        for url, digest in zip(urls, sha256 or [None] * len(urls), strict=True)
    ]


def each(call: Callable[[Request], Result], requests: Sequence[Request]) -> list[Result]:
    return requests[0].catalog.concurrently(call, requests) if requests else []


def again_if_changed(job: Callable[[], Result], requests: Sequence[Request]) -> Result:
    """An object that changes under the job voids what was known of it, so look once more."""
    earlier = [(it.catalog, keep) for it in requests for keep in filed_for(it.catalog, it.choice)]

    def attempt() -> Result:
        try:
            return job()
        except ObjectChangedError:
            for catalog, keep in earlier:  # voided too, though they are still the last whole ones
                file_keep(catalog, keep)
            raise

    with suppress(ObjectChangedError):
        return attempt()
    return attempt()


def _listed(patterns: Patterns, name: str) -> list[str] | None:
    if patterns is None:
        return None
    listed = [patterns] if isinstance(patterns, str) else list(patterns)
    if not all(isinstance(it, str) for it in listed):
        raise TypeError(f'{name} is {patterns!r}; give patterns as text, such as ["*.json"]')
    return listed


def _parse_digest(text: str) -> str:
    """Takes it as sha256sum prints it too, and with a "sha256:" in front."""
    digest = (text.lower().split() or [""])[0].removeprefix("sha256:")
    if len(digest) != 64 or set(digest) - set("0123456789abcdef"):
        raise ValueError(f"{text!r} is not a SHA-256 digest; give its 64 hexadecimal digits")
    return digest


def _check_digest(
    catalog: Catalog,
    url: str,
    blobs: Mapping[str, RemoteBlob],
    expected: str,
    progress: Report | None,
) -> None:
    if len(blobs) != 1:
        raise ValueError(f"{url} is {len(blobs)} files, and a digest is of one; name it")
    (blob,), found, ahead = blobs.values(), hashlib.sha256(), catalog.cache.prefetch_bytes
    for chunk in chunks_of(blob, ahead_bytes=ahead, progress=RunningTotal(blob.size, progress)):
        found.update(chunk)
    if found.hexdigest() != expected:
        raise OSError(
            f"{blob.url} has SHA-256 {found.hexdigest()}, not {expected}; "
            "check the digest, and who wrote the object"
        )
