"""Opens all the files of a checkpoint at versions that belong together."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import xxhash

from ...cache._config import ConfigLike
from ...fs._blob import Blob
from ...fs._errors import ObjectChangedError
from ...fs._store import Store, open_store
from .._errors import FormatError
from ._checkpoint import Checkpoint
from ._locate import NUMBERED_SHARD, Locator, MissingFileError
from ._shards import MAX_SHARDS, Manifest, checked_shard_name, merge_files, read_json_index
from ._sniff import read_file, sniff
from ._sources import Window

_ATTEMPTS = 4


def open_checkpoint(
    url: str | os.PathLike[str],
    *,
    config: ConfigLike = None,
    storage_options: Mapping[str, Any] | None = None,
    mmap: bool = True,
    **settings: object,
) -> Checkpoint:
    """Open a checkpoint file, sharded index, TensorFlow prefix or folder, reading only headers.

    `storage_options` go to the store, and `settings` override `config`. With `mmap=False` arrays
    are copies, which stay intact even if another program rewrites a local file in place.
    """
    store, path = open_store(url, config=config, storage_options=storage_options, **settings)
    return open_with_companions(store, path, (), mmap=mmap)[0]


def open_with_companions(
    store: Store, path: str, companions: Sequence[str], *, mmap: bool = True
) -> tuple[Checkpoint, dict[str, Blob]]:
    """The checkpoint, and those of the named files beside it that exist, already being fetched."""
    for _ in range(_ATTEMPTS - 1):
        try:
            return _open_once(store, path, companions, mmap=mmap)
        except (ObjectChangedError, MissingFileError):
            # A writer got in between, or an answer that is still trusted is out of date.
            if not store.config.offline:
                store.fs.invalidate_cache(path)
    return _open_once(store, path, companions, mmap=mmap)


def _open_once(
    store: Store, path: str, companions: Sequence[str], *, mmap: bool
) -> tuple[Checkpoint, dict[str, Blob]]:
    locator = Locator(store, companions)
    root_path = locator.find(path)
    root = locator.opened[root_path]
    if companions:
        root.prefetch(0, 1)
        for blob in locator.found_companions().values():
            blob.prefetch(0, blob.size)
    if sniff(Window(root)) == "bundle state":
        root_path = _follow_state(store, locator, root_path)
        root = locator.opened[root_path]
    root_name = store.split(root_path)[1]
    manifest = _read_manifest(root, root_name, whole_set=root_path != path)
    shards: dict[str, Blob] = {}
    if manifest is None:
        contents = read_file(Window(root))
    else:
        shards = _open_shards(store, locator, root_path, manifest.files)
        contents = manifest.assemble(shards)
        if store.is_local or sum(blob.size for blob in shards.values()) <= root.block_size:
            contents.entries(contents.names)  # the headers cost nothing, so report damage now
    blobs = {root_name: root} | shards
    checkpoint = Checkpoint(
        contents,
        url=store.describe(path),
        version=_combined_version(blobs),
        blobs=list(blobs.values()),
        prefetch_bytes=store.prefetch_bytes,
        mmap=mmap,
    )
    return checkpoint, locator.found_companions()


def _follow_state(store: Store, locator: Locator, state_path: str) -> str:
    """The path of the index that TensorFlow's `checkpoint` file calls the latest."""
    from ._formats._tensorflow import latest_index_name

    name = latest_index_name(Window(locator.opened[state_path]))
    _open_shards(store, locator, state_path, [name])
    return store.join(store.split(state_path)[0], name)


def _read_manifest(root: Blob, name: str, *, whole_set: bool) -> Manifest | None:
    """What the file says about others, or None if it stands alone."""
    source = Window(root)
    kind = sniff(source)
    if kind == "json":
        return read_json_index(source)
    if kind == "bundle":
        from ._formats import _tensorflow

        return _tensorflow.read_manifest(source, name)
    if kind == "pickle":
        from ._formats import _distributed

        return _distributed.read_manifest(source)
    # By convention a split GGUF is named by its first file. Other shards open by themselves.
    numbered = NUMBERED_SHARD.fullmatch(name)
    if numbered and int(numbered[2]) == 1 and (whole_set or kind == "gguf"):
        stem, _, count, suffix = numbered.groups()
        files = [f"{stem}-{n + 1:05}-of-{count}{suffix}" for n in range(max(1, int(count)))]
        return Manifest(files, merge_files)
    return None


def _open_shards(
    store: Store, locator: Locator, root_path: str, files: Collection[str]
) -> dict[str, Blob]:
    root, folder = locator.opened[root_path], store.split(root_path)[0]
    if len(files) > MAX_SHARDS:
        raise FormatError(f"{root.url} names more than {MAX_SHARDS:,} shards, which is the limit")
    paths = {name: store.join(folder, checked_shard_name(name, url=root.url)) for name in files}
    opened = locator.open([root_path, *paths.values()])
    if root_path not in opened or opened[root_path].version != root.version:
        raise ObjectChangedError(f"{root.url} keeps being replaced while it is opened; try again")
    if missing := [path for path in paths.values() if path not in opened]:
        with suppress(FileNotFoundError):
            store.open(missing[0])  # raises if it is forbidden rather than absent
        others = f" (and {len(missing) - 1} more)" if len(missing) > 1 else ""
        raise MissingFileError(
            f"the shard {store.describe(missing[0])}{others} is missing, though {root.url} "
            "calls for it; finish the upload or download, or save the checkpoint again"
        )
    return {name: opened[path] for name, path in paths.items()}


def _combined_version(blobs: Mapping[str, Blob]) -> str:
    if len(blobs) == 1:
        return next(iter(blobs.values())).version
    versions = sorted((name, blob.version) for name, blob in blobs.items())
    return xxhash.xxh3_128_hexdigest(ascii(versions).encode())
