"""From the versions of some objects to a tree of ordinary files in the cache folder."""

import json
import re
from collections.abc import Mapping
from urllib.parse import unquote
from weakref import WeakKeyDictionary

from ...cache._base import Region, digest
from ...cache._blocks import ReadAhead
from ...cache._disk import (
    CHUNK_BYTES,
    FILES_AT_ONCE,
    TemporaryTree,
    Tree,
    TreePlan,
    check_names,
    is_file_name,
)
from .._objects import Catalog, Progress, RemoteBlob, contents_of
from ._requests import Version

_MAX_AHEAD_BYTES = 2**28

_traced: WeakKeyDictionary[Region, dict[str, int]] = WeakKeyDictionary()  # the trees in use


class _Original:
    """A blob, as the cache folder wants it for making a whole file."""

    def __init__(self, blob: RemoteBlob, ahead_bytes: int, progress: Progress | None) -> None:
        assert blob.source.whole_file
        self._blob, self._progress, self._done_bytes = blob, progress, 0
        self.name, self.size = blob.source.whole_file, blob.size
        self.label = json.dumps({"url": blob.url, "version": blob.entry.version, "size": blob.size})
        chunks = range(0, blob.size, CHUNK_BYTES)
        self._ahead = ReadAhead(([(blob, at, at + CHUNK_BYTES)] for at in chunks), ahead_bytes)

    def read(self, start: int, stop: int) -> bytes:
        self._ahead.reach(start // CHUNK_BYTES)
        return self._blob.read_untraced(start, stop)

    def blocks_ending_in(self, start: int, stop: int) -> list[str]:
        source = self._blob.source
        indexes = source.blocks_of(start, stop)
        is_cut = stop < self.size and stop % source.block_size
        return list(map(source.block_name, indexes[:-1] if is_cut else indexes))

    def note_done(self, count: int) -> None:
        if trace := self._blob.source.trace:  # even if it is there, since a replay starts empty
            trace.read(self._done_bytes, count, 0)
        self._done_bytes += count
        if self._progress:
            self._progress(count)

    def close(self) -> None:
        self._ahead.close()


def plan_for(version: Version, progress: Progress | None = None) -> TreePlan:
    catalog, root = version.catalog, version.selection.root
    if version.selection.is_single_file:
        return plan_for_file(catalog, *version.blobs.values(), progress=progress)
    url, name = catalog.backend.describe(root), _folder_name(catalog, root)
    check_names(version.blobs, url)
    files = _originals(catalog, {f"{name}/{at}": it for at, it in version.blobs.items()}, progress)
    return TreePlan(digest(name, version.keep.contents), url, files, version.keep.contents)


def plan_for_file(catalog: Catalog, blob: RemoteBlob, progress: Progress | None = None) -> TreePlan:
    blobs = {catalog.backend.split(blob.path)[1].rpartition("/")[2] or "file": blob}
    check_names(blobs, blob.url)
    return TreePlan(contents_of(blobs), blob.url, _originals(catalog, blobs, progress))


def _folder_name(catalog: Catalog, root: str) -> str:
    """Programs name a model after its folder, and some choose how to load it by that name."""
    name = catalog.backend.describe(root).rstrip("/").rpartition("/")[2]
    if catalog.backend.is_immutable(root):
        name = re.sub(r"@[0-9a-f]+$", "", name)
    elif catalog.backend.protocol.startswith("http"):
        name = unquote(name)
    return name if is_file_name(name) else "folder"


def _originals(
    catalog: Catalog, blobs: Mapping[str, RemoteBlob], progress: Progress | None
) -> dict[str, _Original]:
    # Blocks that are ahead take room that their file will take next, so none is needed beside it.
    ahead = min(_MAX_AHEAD_BYTES, catalog.cache.prefetch_bytes // min(len(blobs), FILES_AT_ONCE))
    return {name: _Original(blob, ahead, progress) for name, blob in blobs.items()}


def build(catalog: Catalog, plan: TreePlan) -> Tree | TemporaryTree:
    """The tree, which stays for as long as the result is referred to."""
    return _in_cache_folder(catalog, plan) or TemporaryTree(plan)


def build_to_hold(catalog: Catalog, plan: TreePlan) -> Tree:
    if not (tree := _in_cache_folder(catalog, plan)):
        raise OSError(
            f"cannot keep a copy of {plan.url}: check cache_dir, and that disk_bytes is not 0"
        )
    return tree


def _in_cache_folder(catalog: Catalog, plan: TreePlan) -> Tree | None:
    tree = catalog.cache.tiers.provide_tree(plan)
    if tree and catalog.recorder:
        _traced[tree.lock] = charges = plan.charges
        overhead = sum(charges.values()) - sum(it.size for it in plan.files.values())
        held = {name: size for one in list(_traced.values()) for name, size in one.items()}
        catalog.recorder.copy(plan.key, overhead_bytes=overhead, held_bytes=sum(held.values()))
    return tree
