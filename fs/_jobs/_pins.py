"""Local copies that outlast their process: for a time by a lease, or for good by a pin."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...cache._base import digest
from ...cache._blocks import RunningTotal
from ...cache._disk import Hold, Maintenance, check_link, lease_tree, pin_tree
from ...cache._settings import CacheConfig
from .._objects import Url, as_shown, file_keep, is_at
from ._requests import (
    Patterns,
    Report,
    Request,
    Version,
    again_if_changed,
    each,
    requests_for,
)
from ._trees import build_to_hold, plan_for


@dataclass(frozen=True, kw_only=True)
class Pinned:
    url: str
    path: str
    files: int
    bytes: int
    links: list[str]


def lease_copies(
    urls: Sequence[Url],
    *,
    seconds: float,
    config: CacheConfig,
    include: Patterns = None,
    exclude: Patterns = None,
    sha256: Sequence[str] = (),
    progress: Report | None = None,
) -> list[str]:
    """A local path for each URL, kept from eviction for that long."""
    requests = requests_for(urls, config, include=include, exclude=exclude, sha256=sha256)

    def lease() -> list[str]:
        versions = each(lambda request: request.version_for_copy(), requests)
        tally = RunningTotal(sum(version.size for version in versions), progress)
        # All are built before any is leased, so that a failure leaves no lease behind.
        trees = [build_to_hold(it.catalog, plan_for(it, tally)) for it in versions]
        for version, tree in zip(versions, trees, strict=True):
            lease_tree(tree, _hold_for(version, version.keep.request), seconds=seconds)
            file_keep(version.catalog, version.keep)
        return [str(tree.path) for tree in trees]

    return again_if_changed(lease, requests)


def pin(
    url: Url,
    *,
    config: CacheConfig,
    include: Patterns = None,
    exclude: Patterns = None,
    link: Path | None = None,
    progress: Report | None = None,
) -> Pinned:
    """Keep the store's present version. An earlier pin of the URL stays until this one is whole."""
    links = [os.path.abspath(link)] if link else []
    for path in links:
        check_link(Path(path))
    request = Request.of(url, config, include=include, exclude=exclude)

    def renew() -> Pinned:
        version = request.version_for_copy(fresh=True)
        tree = build_to_hold(
            version.catalog, plan_for(version, RunningTotal(version.size, progress))
        )
        template = _hold_for(version, digest("pin", version.keep.place))
        hold = pin_tree(tree, template._replace(links=links))
        file_keep(version.catalog, version.keep)
        files, size = len(version.blobs), version.size
        return Pinned(url=hold.url, path=str(tree.path), files=files, bytes=size, links=hold.links)

    return again_if_changed(renew, [request])


def unpin(url: str, *, config: CacheConfig) -> list[Hold]:
    """End the pins and leases of a URL, or on the copy at a local path. The store is not asked."""
    maintenance, parts = Maintenance(config), Path(os.path.realpath(url)).parts
    ended = maintenance.end_holds(lambda held, tree: is_at(held, url) or tree in parts)
    if not ended:
        others = sorted({hold.url for hold in maintenance.holds()})
        advice = f"give one of {', '.join(others[:5])}{', ...' * (len(others) > 5)}"
        raise FileNotFoundError(
            f"{as_shown(url)} is neither pinned nor leased; {advice if others else 'nothing is'}"
        )
    return ended


def _hold_for(version: Version, name: str) -> Hold:
    keep = version.keep
    return Hold(name, keep.url, [], [], keep.made, None, [], keep.subjects, keep.attachment())
