"""Fills every rank's cache with some objects, for which the store sends each block once."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ....cache._base import format_size
from ....cache._disk import FIXED_BYTES, disk_cap, disk_charge, file_size
from ....fs._access import accept_block
from ....fs._objects import RemoteBlob
from ..._mpi import Ranks
from .._loading import ByteProgress

_ROUND_BYTES = 32 * 2**20  # what passes between the ranks at once
_TURN_BYTES = 4 * 2**20  # small blocks are dealt out in runs, which one request brings
_USABLE_SHARE = 0.9  # of a cache; the rest is for records and whatever else is being read

_log = logging.getLogger("millpond.tensor_io")


class _Block(NamedTuple):
    blob: RemoteBlob
    number: int

    @property
    def size(self) -> int:
        return self.blob.source.block_length(self.number)

    @property
    def span(self) -> tuple[int, int]:
        start = self.number * self.blob.block_size
        return start, start + self.size

    def is_cached(self) -> bool:
        return self.blob.cache.renew(self.blob.source, self.number)


def exchange_blocks(
    ranks: Ranks, blobs: Sequence[RemoteBlob], progress: ByteProgress | None
) -> None:
    """Collective. A block comes from a rank that has it, or else the ranks take turns to fetch."""
    blocks = [_Block(blob, n) for blob in blobs for n in blob.source.blocks_of(0, blob.size)]
    if (count := min(ranks.gather(_count_that_fits(blocks)))) < len(blocks) and not ranks.rank:
        _log.warning(
            "a rank's cache is too small for %s, so each rank fetches the last %s by itself; "
            "raise disk_bytes",
            blobs[-1].url,
            format_size(sum(block.size for block in blocks[count:])),
        )
    if not (blocks := blocks[:count]):
        return
    cached = np.array(ranks.gather(np.array([block.is_cached() for block in blocks])))
    senders = _choose_senders(blocks, cached)
    lacking = [(blocks[at], senders[at] == ranks.rank) for at in np.flatnonzero(~cached.all(0))]
    total, done = sum(block.size for block, _ in lacking), 0
    per_round = max(1, _ROUND_BYTES // blobs[0].block_size)
    try:
        _start_fetching([block for block, is_ours in lacking if is_ours])
        for first in range(0, len(lacking), per_round):
            done += _pass_round(ranks, lacking[first : first + per_round])
            if progress:
                progress(done, total)
    except BaseException:
        for blob in blobs:
            blob.cancel_prefetch()
        raise


def _count_that_fits(blocks: Sequence[_Block]) -> int:
    """How many of the blocks, from the first on, this rank's cache can hold together."""
    if not blocks or not blocks[0].blob.caches:
        return 0
    config = blocks[0].blob.source.catalog.config
    sizes = [block.size for block in blocks]
    charges = [disk_charge(file_size(it.size, it.blob.source.label)) for it in blocks]
    on_disk = np.cumsum(charges) <= disk_cap(config) * _USABLE_SHARE - FIXED_BYTES
    in_memory = np.cumsum(sizes) <= config.memory_bytes * _USABLE_SHARE
    return int((on_disk if config.disk_bytes else in_memory).sum())


def _choose_senders(blocks: Sequence[_Block], cached: np.ndarray) -> list[int]:
    """`cached[rank, block]` is the same on every rank, and so is the answer."""
    size, missing = len(cached), int((~cached.any(0)).sum())
    run = max(1, min(_TURN_BYTES // blocks[0].blob.block_size, missing // size))
    senders, dealt = [], 0
    for at, block in enumerate(blocks):
        if (holders := np.flatnonzero(cached[:, at])).size:
            senders.append(int(holders[at % holders.size]))
        elif not block.blob.source.supports_ranges:  # it comes whole, to whoever asks
            senders.append(0)
        else:
            dealt += 1  # rank 0 has fetched the headers, so it comes last
            senders.append(((dealt - 1) // run + 1) % size)
    return senders


def _start_fetching(blocks: Sequence[_Block]) -> None:
    first = 0
    for at, (blob, number) in enumerate(blocks):
        if at + 1 == len(blocks) or blocks[at + 1] != (blob, number + 1):
            blob.prefetch(blocks[first].span[0], blocks[at].span[1])
            first = at + 1


def _pass_round(ranks: Ranks, turns: Sequence[tuple[_Block, bool]]) -> int:
    """Each block comes with whether this rank is its sender. Returns their bytes."""
    ours = {at: block for at, (block, is_ours) in enumerate(turns) if is_ours}
    for blob, number in ours.values():
        blob.cache.wait_for(blob.source, number)
    ranks.gather(None)  # ranks that share the sender's folder have the block from here on
    needed = {at for at, (block, _) in enumerate(turns) if not block.is_cached()}
    wanted = set().union(*ranks.gather(needed))
    parcels = ranks.gather({at: it.blob.read(*it.span) for at, it in ours.items() if at in wanted})
    # Each starts elsewhere, so that ranks with one folder share the writing.
    for parcel in parcels[ranks.rank :] + parcels[: ranks.rank]:
        for at in needed & parcel.keys():
            accept_block(*turns[at][0], parcel[at])
    return sum(block.size for block, _ in turns)
