"""Notices random access that makes the cache fetch far more than is used."""

import warnings

import numpy as np

from ....cache._base import format_size
from .._errors import RandomAccessWarning
from .._shards import ChunkCatalog, cache_capacity

_READS_PER_CHECK = 128
_TOLERATED_WASTE = 4


class LocalityWatch:
    def __init__(self, catalog: ChunkCatalog) -> None:
        self._catalog = catalog
        store = catalog.store
        self._watching = not store.is_local and catalog.total_bytes > cache_capacity(store)
        self._indexes: list[int] = []

    def observe(self, indexes: np.ndarray) -> None:
        if not self._watching:
            return
        self._indexes += indexes.tolist()
        if len(self._indexes) < _READS_PER_CHECK:
            return
        recent, self._indexes = np.array(self._indexes[:_READS_PER_CHECK]), []
        catalog = self._catalog
        sample_bytes = catalog.total_bytes / catalog.first_samples()[-1]
        block_bytes = min(
            catalog.shards[0].blob.block_size, catalog.total_bytes / len(catalog.shards)
        )
        blocks = len(np.unique(recent * sample_bytes // block_bytes))
        capacity = cache_capacity(catalog.store)
        is_scattered = blocks > _READS_PER_CHECK // 2 or blocks * block_bytes > capacity
        waste = blocks * block_bytes / (_READS_PER_CHECK * sample_bytes)
        if is_scattered and waste > _TOLERATED_WASTE:
            self._watching = False
            warnings.warn(
                f"samples are being read at random from {format_size(catalog.total_bytes)} through "
                f"a cache of {format_size(capacity)}, so each miss fetches about "
                f"{block_bytes / sample_bytes:.0f} times the bytes it uses; shuffle with "
                "dataset.loader() or DataLoader(dataset, batch_sampler=dataset.batch_sampler())",
                RandomAccessWarning,
                stacklevel=4,
            )
