"""Opens all the files of a checkpoint at versions that belong together."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import xxhash

from ....cache._settings import ConfigLike
from ....fs._access import Store, Ticket, open_store
from ....fs._objects import Blob
from ....fs._stores.transport import ObjectChangedError
from ..._errors import FormatError
from ..._mpi import Ranks
from .._formats import SAVED_SHARD, NumberedShard, merge_files, read_file, read_manifest, sniff
from .._layout import (
    MAX_SHARDS,
    ByteRange,
    Contents,
    Folder,
    Manifest,
    MissingFileError,
    warn_left_out,
)
from .._loading import ByteProgress, Checkpoint
from ._agreement import opening_together, require_same_files
from ._exchange import exchange_blocks
from ._locate import Locator

_ATTEMPTS = 4


class _Files(NamedTuple):
    """A checkpoint's files and their companions, at versions that belong together."""

    root_name: str
    whole_set: bool  # whether a numbered shard stands for all of them
    blobs: dict[str, Blob]  # the root and the shards, by name
    companions: dict[str, Blob]


def open_checkpoint(
    url: str | os.PathLike[str],
    *,
    config: ConfigLike = None,
    storage_options: Mapping[str, Any] | None = None,
    mmap: bool = True,
    comm: Any = None,
    variant: str | None = None,
    **settings: object,
) -> Checkpoint:
    """Open a checkpoint file, sharded index, TensorFlow prefix or folder, reading only headers.

    `storage_options` go to the store, and `settings` override `config`. With `mmap=False` arrays
    are copies, which stay intact even if another program rewrites a local file in place.
    `variant` chooses among the weights in a model's or a pipeline's folder, such as "fp16".

    With `comm`, an mpi4py communicator, all its ranks must make this call. They open one version,
    fetch a part each and exchange the parts, and return with the whole checkpoint cached.
    """
    with opening_together(comm, url) as ranks:
        store, path = open_store(url, config=config, storage_options=storage_options, **settings)
        return open_with_companions(store, path, (), mmap=mmap, ranks=ranks, variant=variant)[0]


def open_with_companions(
    store: Store,
    path: str,
    companions: Sequence[str],
    *,
    mmap: bool = True,
    ranks: Ranks | None = None,
    progress: ByteProgress | None = None,
    variant: str | None = None,
    expected: str | None = None,
) -> tuple[Checkpoint, dict[str, Blob]]:
    """The checkpoint, and those of the named files beside it that exist, already being fetched.

    `progress` follows the exchange between `ranks`. The file `expected` is looked for first.
    """
    if variant is not None and not re.fullmatch(r"\w[\w.-]*", variant):
        raise ValueError(f'variant is {variant!r}; use a name such as "fp16", or None')

    def attempt() -> tuple[Checkpoint, dict[str, Blob]]:
        with ranks.together() if ranks else nullcontext():
            if ranks:
                files = _find_together(store, path, companions, variant, ranks, progress)
                manifest = _read_manifest(files, Folder(partial(_among, files.blobs), variant))
            else:
                files, manifest = _find(
                    store, path, companions, variant, fetches_companions=True, expected=expected
                )
            return _assemble(store, path, files, manifest, mmap=mmap), files.companions

    for _ in range(_ATTEMPTS - 1):
        try:
            return attempt()
        except (ObjectChangedError, MissingFileError):
            # A writer got in between, or an answer that is still trusted is out of date.
            if not store.config.for_url(store.describe(path)).offline:
                store.fs.invalidate_cache(path)
    return attempt()


def _find(
    store: Store,
    path: str,
    companions: Sequence[str],
    variant: str | None,
    *,
    fetches_companions: bool = False,
    expected: str | None = None,
) -> tuple[_Files, Manifest | None]:
    locator = Locator(store, companions, variant)
    root_path = locator.find(path, expected)
    root = locator.opened[root_path]
    if companions and fetches_companions:
        root.prefetch(0, 1)
        for blob in locator.found_companions().values():
            blob.prefetch(0, blob.size)
    if read_pointer := sniff(ByteRange(root)).read_pointer:
        name = read_pointer(ByteRange(root))
        _open_shards(store, locator, root_path, [name])
        root_path = store.join(store.split(root_path)[0], name)
        root = locator.opened[root_path]
    root_name = store.split(root_path)[1]
    files = _Files(root_name, root_path != path, {root_name: root}, {})
    folder = Folder(partial(_look_up, store, locator, root_path), variant)
    if manifest := _read_manifest(files, folder):
        shards = _open_shards(store, locator, root_path, [*folder.used, *manifest.files])
        for name, blob in folder.used.items():
            if shards[name].version != blob.version:
                raise ObjectChangedError(f"{blob.url} keeps being replaced; try again")
        files.blobs.update(shards | folder.used)
    files.companions.update(locator.found_companions())
    return files, manifest


def _find_together(
    store: Store,
    path: str,
    companions: Sequence[str],
    variant: str | None,
    ranks: Ranks,
    progress: ByteProgress | None,
) -> _Files:
    if store.is_local:
        files, _ = _find(store, path, companions, variant)
        require_same_files(ranks, [*files.blobs.values(), *files.companions.values()])
        return files

    def find_tickets() -> tuple[str, bool, list[dict[str, Ticket]]]:
        (root_name, whole_set, *groups), _ = _find(store, path, companions, variant)
        tickets = [{name: Ticket.of(blob) for name, blob in group.items()} for group in groups]
        return root_name, whole_set, tickets

    tickets: list[dict[str, Ticket]]
    root_name, whole_set, tickets = ranks.broadcast(None if ranks.rank else find_tickets())
    blobs, beside = ({name: it.redeem(store) for name, it in group.items()} for group in tickets)
    exchange_blocks(ranks, [*beside.values(), *blobs.values()], progress)
    return _Files(root_name, whole_set, {**blobs}, {**beside})


def _assemble(
    store: Store, path: str, files: _Files, manifest: Manifest | None, *, mmap: bool
) -> Checkpoint:
    root = files.blobs[files.root_name]
    if manifest is None:
        contents = read_file(ByteRange(root))
        _warn_if_one_shard(root.url, files.root_name, contents)
    else:
        shards = {name: files.blobs[name] for name in manifest.files}
        contents = manifest.assemble(shards)
        if store.is_local or sum(blob.size for blob in shards.values()) <= root.block_size:
            contents.entries(contents.names)  # the headers cost nothing, so report damage now
    return Checkpoint(
        contents,
        url=store.describe(path),
        version=_combined_version(files.blobs),
        blobs=list(files.blobs.values()),
        prefetch_bytes=store.prefetch_bytes,
        mmap=mmap,
    )


def _warn_if_one_shard(url: str, name: str, contents: Contents) -> None:
    shard = NumberedShard.parse(name)
    is_split = contents.format == "gguf" and contents.metadata().get("split.count", 0) not in (0, 1)
    if is_split or SAVED_SHARD.fullmatch(name) or (shard and shard.total > 1):
        warn_left_out(url, ["the other shards"], "it is one of a set; open its index or its folder")


def _read_manifest(files: _Files, folder: Folder) -> Manifest | None:
    """What the root says about others, or None if it stands alone."""
    name = files.root_name
    source = ByteRange(files.blobs[name])
    format = sniff(source)
    if manifest := read_manifest(format, source, name, folder):
        return manifest
    first = NumberedShard.parse(name)
    if not first or first.number > 1 or not (files.whole_set or format.first_part_opens_all):
        return None
    count = max(1, min(first.total, MAX_SHARDS + 1))
    names = [first.sibling(first.number + n) for n in range(count)]
    if first.number == 0:  # the total is the count, or in some sets the last number
        names += folder.existing([first.sibling(count)])
    return Manifest(names, merge_files)


def _among(blobs: Mapping[str, Blob], names: Collection[str], _: bool) -> dict[str, Blob]:
    """For a rank that was given all the checkpoint's files."""
    return {name: blobs[name] for name in names if name in blobs}


def _look_up(
    store: Store, locator: Locator, root_path: str, names: Collection[str], are_required: bool
) -> dict[str, Blob]:
    paths = _shard_paths(store, root_path, names)
    opened = locator.existing(list(paths.values()))
    if are_required:
        _require_all(store, root_path, paths.values(), opened)
    return {name: opened[path] for name, path in paths.items() if path in opened}


def _open_shards(
    store: Store, locator: Locator, root_path: str, files: Collection[str]
) -> dict[str, Blob]:
    root, paths = locator.opened[root_path], _shard_paths(store, root_path, files)
    opened = locator.open([root_path, *paths.values()])
    if root_path not in opened or opened[root_path].version != root.version:
        raise ObjectChangedError(f"{root.url} keeps being replaced while it is opened; try again")
    _require_all(store, root_path, paths.values(), opened)
    return {name: opened[path] for name, path in paths.items()}


def _shard_paths(store: Store, root_path: str, names: Collection[str]) -> dict[str, str]:
    url, folder = store.describe(root_path), store.split(root_path)[0]
    if len(names) > MAX_SHARDS:
        raise FormatError(f"{url} names more than {MAX_SHARDS:,} shards, which is the limit")
    return {name: store.join(folder, _checked_shard_name(name, url=url)) for name in names}


def _require_all(
    store: Store, root_path: str, paths: Collection[str], opened: Mapping[str, Blob]
) -> None:
    if missing := [path for path in paths if path not in opened]:
        with suppress(FileNotFoundError):
            store.open(missing[0])  # raises if it is forbidden rather than absent
        others = f" (and {len(missing) - 1} more)" if len(missing) > 1 else ""
        raise MissingFileError(
            f"the shard {store.describe(missing[0])}{others} is missing, though "
            f"{store.describe(root_path)} calls for it; finish the upload or download, or save "
            "the checkpoint again"
        )


def is_plain_name(name: str) -> bool:
    """Whether a name from a file stays inside the file's folder."""
    # Stores give these characters meanings of their own: queries, escapes, chains and drives.
    has_syntax = any(mark in name for mark in "\\?#%:") or not name.isprintable()
    return not (has_syntax or any(part.strip() in ("", ".", "..") for part in name.split("/")))


def _checked_shard_name(name: str, *, url: str) -> str:
    if not is_plain_name(name):
        raise FormatError(
            f"{url} names the shard {name!r:.200}, which could lead outside its folder; "
            "shards must have plain relative names"
        )
    return name


def _combined_version(blobs: Mapping[str, Blob]) -> str:
    if len(blobs) == 1:
        return next(iter(blobs.values())).version
    versions = sorted((name, blob.version) for name, blob in blobs.items())
    return xxhash.xxh3_128_hexdigest(ascii(versions).encode())
