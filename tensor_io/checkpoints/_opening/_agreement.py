"""Checks that the ranks which open a checkpoint together all mean the same one."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import xxhash

from ....fs._objects import Blob, chunks_of, clean_url, is_plain_local
from ....fs._stores.transport import ObjectChangedError, content_query, public_url
from ..._mpi import Ranks


@contextmanager
def opening_together(comm: Any, url: str | os.PathLike[str]) -> Iterator[Ranks | None]:
    """Yields the communicator's ranks, or None for a process on its own."""
    if not (ranks := Ranks.of(comm)):
        yield None
        return
    with ranks.together():
        # Local paths may differ, since each host may keep its copy in another place.
        text = "a local path" if is_plain_local(text := clean_url(url)) else text
        first, *others = ranks.gather((public_url(text), content_query(text.partition("?")[2])))
        for rank, other in enumerate(others, 1):
            if other != first:
                raise ValueError(
                    f"the ranks were given different checkpoints: {first[0]} on rank 0, and "
                    f"{other[0]} on rank {rank}; give them one URL, or leave out comm"
                )
        yield ranks


def require_same_files(ranks: Ranks, blobs: Sequence[Blob]) -> None:
    """Local files are read whole only if they are not the very same ones on every rank."""
    if _all_equal(ranks.gather([blob.version for blob in blobs])):
        return
    digest = xxhash.xxh3_128()
    for blob in blobs:
        for chunk in chunks_of(blob, ahead_bytes=0):
            digest.update(chunk)
    urls, digests = zip(*ranks.gather((blobs[0].url, digest.digest())), strict=True)
    if not _all_equal(digests):
        rank = next(rank for rank, found in enumerate(digests) if found != digests[0])
        raise ObjectChangedError(
            f"{urls[0]} on rank 0 and {urls[rank]} on rank {rank} are different checkpoints; "
            "copy one of them to every host, or give the ranks its URL in a store"
        )


def _all_equal(values: Sequence[object]) -> bool:
    return all(value == values[0] for value in values)
