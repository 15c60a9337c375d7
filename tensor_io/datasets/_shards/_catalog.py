"""All the chunks of a dataset in one numbering, and how many samples each holds."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, TypeVar

import numpy as np

from ....cache._base import Workers
from ....cache._blocks import has_room_for
from ._prefetch import Prefetcher, prefetch_distance
from ._shard import CHUNK_BYTES, NUMBERING, Shard

Result = TypeVar("Result")


def each_header(shards: Sequence[Shard], ask: Callable[[Shard], Result]) -> list[Result]:
    """Ask each shard something that may cost it a request or two."""
    store = shards[0].store
    if store.is_local or len(shards) == 1:
        return [ask(shard) for shard in shards]
    threads = min(store.config.concurrency, store.prefetch_bytes // shards[0].blob.block_size)
    with closing(Workers(max(1, threads))) as workers:
        return list(workers.map(ask, shards))


class ChunkCatalog:
    def __init__(
        self,
        shards: Sequence[Shard],
        names: Sequence[str],
        *,
        given_index: np.ndarray | None = None,
        numbering: int = NUMBERING,
        open_twin: Callable[[], "ChunkCatalog"] | None = None,
    ) -> None:
        self.numbering, self._open_twin = numbering, open_twin
        self._twin: ChunkCatalog | None = None
        # Only for a selection that is not in stored order: its own number for each stored sample.
        self.given_index = given_index
        self.stored_index = None if given_index is None else np.argsort(given_index)
        self.fingerprint: Any = None
        self.shards, self.names = shards, names
        self.store = shards[0].store
        chunk_counts = np.array([shard.chunk_count for shard in shards])
        sizes = np.array([shard.blob.size for shard in shards])
        self.total_bytes = int(sizes.sum())
        self.first_chunk = np.concatenate(([0], np.cumsum(chunk_counts)))  # by shard
        self.shard_of = np.repeat(np.arange(len(shards)), chunk_counts)  # by chunk, as are the rest
        self.chunk_of = np.arange(len(self.shard_of)) - self.first_chunk[self.shard_of]
        self.weights = np.full(len(self.shard_of), CHUNK_BYTES)
        self.weights[self.first_chunk[1:] - 1] = sizes - (chunk_counts - 1) * CHUNK_BYTES
        self.weights = np.maximum(self.weights, shards[0].min_chunk_weight)
        self._first_sample: np.ndarray | None = None
        if not self.store.is_local and has_room_for(self.total_bytes, self.store.disk_bytes):
            for shard in shards:
                shard.fits_cache = True

    def twin(self) -> "ChunkCatalog":
        """The same URLs in the other numbering. Raises ValueError if they make no dataset in it."""
        if not self._open_twin:
            raise ValueError("a selection has only one numbering")
        self._twin = self._twin or self._open_twin()
        return self._twin

    def first_samples(self) -> np.ndarray:
        """The index of each chunk's first sample, and then the dataset's length."""
        if self._first_sample is None:
            self.summarize()
            counts = (shard.summary()["counts"] for shard in self.shards)
            self._first_sample = np.cumsum([0, *itertools.chain.from_iterable(counts)])
        return self._first_sample

    @property
    def has_small_files(self) -> bool:
        """Whether it is loose files whose requests cost more than their bytes, in one store."""
        first = self.shards[0]
        is_small = self.total_bytes <= len(self.shards) * first.min_chunk_weight
        return is_small and first.fits_cache and all(it.store is self.store for it in self.shards)

    @property
    def is_counted(self) -> bool:
        return self._first_sample is not None

    def counts(self) -> np.ndarray:
        return np.diff(self.first_samples())

    def needs_scan(self) -> bool:
        """Whether counting would have to fetch whole shards."""
        if self._first_sample is not None or self.store.is_local:
            return False
        return any(shard.is_scanned and not shard.known_summary() for shard in self.shards)

    def summarize(self, progress: Callable[[int, int], None] | None = None) -> None:
        """Index the shards that need it. `progress` gets the bytes done and the bytes in all."""
        pending = [shard for shard in self.shards if not shard.known_summary()]
        if not pending:
            return
        if not pending[0].is_scanned:
            each_header(pending, Shard.summary)
            return
        chunks = [(shard, chunk) for shard in pending for chunk in range(shard.chunk_count)]
        done, total, cursor = 0, sum(shard.blob.size for shard in pending), None
        with Prefetcher(chunks, prefetch_distance(self.store, self.total_bytes)) as prefetcher:
            for shard, chunk in chunks:
                prefetcher.advance()
                cursor = shard.load(chunk, cursor if chunk else None)[1]
                done += len(range(*shard.extent(chunk)))
                if progress:
                    progress(done, total)
