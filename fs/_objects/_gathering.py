"""Chooses the cheapest way to each of many objects: the cache, a listing, or one GET."""

from collections.abc import Iterable, Mapping, Sequence

from ...cache._base import Task
from ...cache._counting import Waiting
from ...cache._records import Record
from ._catalog import Catalog, entry_in
from ._errand import Errand, Gathered
from ._remote_blob import RemoteBlob
from ._small_objects import SmallObjects

_MAX_FIRST_BLOCK_BYTES = 2**24  # each request under way holds one in memory
_TINY_BYTES = 2**18  # such an object is fetched whole for any part of it


def gather(catalog: Catalog, wholes: Mapping[str, bool]) -> dict[str, Gathered]:
    """Bytes, a blob or an error for some of the paths. `wholes` says which are read to the end."""
    paths = [path for path in wholes if _is_plain(catalog, path)]
    records = catalog.recall.stats(paths, are_read=True)
    found: dict[str, Gathered] = {}
    errands, expired = list[Errand](), dict[str, Record | None]()
    has_tried = False

    def take_fresh(path: str, record: Record) -> None:
        if blob := _blob_of(catalog, path, record):
            found[path] = blob
            is_small = 0 < blob.size <= (blob.block_size if wholes[path] else _TINY_BYTES)
            if is_small and len(paths) > 1 and not _is_cached(blob) and _may_send(catalog, path):
                errands.append(Errand(catalog, path, record, blob))

    for path, record in records.items():
        if record and catalog.is_fresh(path, record):
            take_fresh(path, record)
        elif not wholes[path] or _is_likely_held(catalog, path, record):
            expired[path] = record
        elif _may_send(catalog, path):
            errands.append(Errand(catalog, path, record))
        elif not (catalog.backend.lists_versions or has_tried):
            found.update(_try_out(catalog, path))
            has_tried = True
    for path, record in catalog.confirm_by_listing(expired).items():
        take_fresh(path, record)
    if errands[1:] and errands[0].store not in SmallObjects.of(catalog).tried_stores:
        first = errands.pop(0)  # alone, since it may teach us the bucket's region
        found |= _run(catalog, [first]) or _try_out(catalog, first.path)
    return found | _run(catalog, errands) if errands else found


def gather_soon(catalog: Catalog, path: str) -> RemoteBlob | Task[Gathered | None] | None:
    """For one whole object, without waiting: a blob whose first block is cached, or an errand."""
    if not _is_plain(catalog, path):
        return None
    record, blob = catalog.recall.stat(path), None
    if record and catalog.is_fresh(path, record):
        blob = _blob_of(catalog, path, record)
        if not blob or not 0 < blob.size <= blob.block_size:
            return None
        if _is_cached(blob):
            return blob
    elif _is_likely_held(catalog, path, record):
        return None
    if not _may_send(catalog, path):
        return None
    SmallObjects.of(catalog).send([errand := Errand(catalog, path, record, blob)])
    return errand


def prefetch_together(
    catalog: Catalog, blobs: Iterable[RemoteBlob]
) -> Sequence[tuple[RemoteBlob, Task]]:
    """Start bringing whole blobs into the cache. A task that ends with bytes has its blob's.

    Any other blob has to be read. An errand asks for the current version, and if that is another,
    reading the blob says so.
    """
    errands = list[Errand]()
    for blob in blobs:
        is_small = 0 < blob.size <= blob.block_size and not blob.source.survey
        if is_small and _is_cached(blob):
            continue
        path, store = blob.path, blob.source.store
        if is_small and _is_plain(catalog, path) and _may_send(catalog, path, store):
            errands.append(errand := Errand(catalog, blob.path, None, blob))
            errand.is_for_blob = True
        else:
            blob.prefetch(0, blob.size)
    if errands:
        SmallObjects.of(catalog).send(errands)
    return [(errand.blob, errand) for errand in errands if errand.blob]


def _run(catalog: Catalog, errands: list[Errand]) -> dict[str, Gathered]:
    outcomes: dict[str, Gathered] = {}
    try:
        SmallObjects.of(catalog).send(errands)
        with Waiting(catalog.cache.stats):
            for errand in reversed(errands):  # so that this thread wakes once, not for each
                if (outcome := errand.result()) is not None:
                    outcomes[errand.path] = outcome
    except BaseException:
        for errand in errands:
            errand.cancel()
        raise
    return outcomes


def _is_plain(catalog: Catalog, path: str) -> bool:
    """A trace has to see each question and read. The Hub's versions come with a commit."""
    backend = catalog.backend
    return not (catalog.recorder or backend.branch_of(path) or backend.is_immutable(path))


def _blob_of(catalog: Catalog, path: str, record: Record) -> RemoteBlob | None:
    entry = entry_in(record)
    if entry and entry.is_file and entry.version is not None and entry.size is not None:
        return RemoteBlob(catalog, path, entry, None)
    return None


def _is_cached(blob: RemoteBlob) -> bool:
    return blob.cache.tiers.has(blob.source, 0)


def _is_likely_held(catalog: Catalog, path: str, expired: Record | None) -> bool:
    """If so, or if the object was absent or large, confirming it costs less than fetching."""
    if not expired:
        return False
    blob = _blob_of(catalog, path, expired)
    return not blob or not 0 < blob.size <= blob.block_size or _is_cached(blob)


def _may_send(catalog: Catalog, path: str, store: str = "") -> bool:
    small, store = SmallObjects.of(catalog), store or catalog.store_of(path)
    block_size = catalog.config_for(path).block_size
    return (
        0 < block_size <= min(_MAX_FIRST_BLOCK_BYTES, catalog.cache.capacity_bytes)
        and (catalog.backend.lists_versions or store in small.tried_stores)
        and not catalog.config.shared_cache  # which is asked by version, before the store
        and small.suits(store)
        and catalog.may_ask(path)
    )


def _try_out(catalog: Catalog, path: str) -> dict[str, Gathered]:
    """By the usual path. A web server that names no version would send each object twice."""
    try:
        blob = RemoteBlob.current(catalog, path)
    except OSError as error:
        return {path: error}
    if not blob.source.survey:
        SmallObjects.of(catalog).tried_stores.add(blob.source.store)
    return {path: blob}
