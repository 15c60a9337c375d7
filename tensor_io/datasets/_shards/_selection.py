"""Some of a dataset's samples, as shards of their own."""

import hashlib
import itertools
from bisect import bisect_left

import numpy as np

from ._catalog import ChunkCatalog
from ._recent import Recent
from ._shard import EMPTY_CHUNK, Chunk, Cursor, Damage, Sample, Shard, Span, Summary

Indexes = range | np.ndarray  # in rising order; an array may repeat one


class SelectedShard(Shard):
    """Has the chunks of another shard, with fewer samples in them."""

    def __init__(self, whole: Shard, indexes: Indexes) -> None:
        listed = repr(indexes).encode() if isinstance(indexes, range) else indexes.tobytes()
        layout = f"{whole.layout},{hashlib.blake2b(listed, digest_size=8).hexdigest()}"
        super().__init__(whole.store, whole.blob, layout=layout)
        self.min_chunk_weight = whole.min_chunk_weight
        self.reads_blocks_once = whole.reads_blocks_once
        self.fits_cache, self.needs_earlier_chunks = whole.fits_cache, whole.needs_earlier_chunks
        self._whole, self._indexes = whole, indexes
        self._firsts = list(itertools.accumulate(whole.summary()["counts"], initial=0))
        self._edges = [bisect_left(indexes, first) for first in self._firsts]
        self._summary = self._summarize()

    @property
    def chunk_count(self) -> int:
        return self._whole.chunk_count

    def extent(self, chunk: int) -> tuple[int, int]:
        return self._whole.extent(chunk)

    def entry_chunks(self) -> list[int]:
        return list(self._whole.entry_chunks())

    def is_unrevised(self, summary: Summary | None = None) -> bool:
        return self._whole.is_unrevised()

    def describe_offset(self, offset: int) -> str:
        return self._whole.describe_offset(offset)

    def describe_sample(self, chunk: int, ordinal: int) -> str:
        return self._whole.describe_sample(chunk, self._ordinals(chunk, [ordinal])[0])

    def _summarize(self) -> Summary:
        return {"counts": np.diff(self._edges).tolist()}

    def _ordinals(self, chunk: int, ordinals: list[int]) -> list[int]:
        edge, first = self._edges[chunk], self._firsts[chunk]
        return [int(self._indexes[edge + ordinal]) - first for ordinal in ordinals]

    def _is_needed(self, chunk: int) -> bool:
        stop = self._edges[-1] if self._whole.needs_earlier_chunks else self._edges[chunk + 1]
        return self._edges[chunk] < stop

    def _load(self, chunk: int, cursor: Cursor | None) -> tuple[Chunk, Cursor | None]:
        if not self._is_needed(chunk):
            return EMPTY_CHUNK, None
        whole, following = self._whole.load(chunk, cursor)

        def take(ordinals: list[int]) -> list[Sample | Damage]:
            return whole.take(self._ordinals(chunk, ordinals))

        count = self._edges[chunk + 1] - self._edges[chunk]
        return whole._replace(length=count, take=take), following

    def read_as_stored(
        self, chunk: int, ordinals: list[int], recent: Recent
    ) -> list[Sample | Damage]:
        return self._whole.read(chunk, self._ordinals(chunk, ordinals), recent)

    def spans(self, chunk: int) -> list[Span]:
        return self._whole.spans(chunk) if self._is_needed(chunk) else []

    def header_spans(self) -> list[Span]:
        return self._whole.header_spans()


def select(catalog: ChunkCatalog, indexes: range | np.ndarray) -> ChunkCatalog:
    """The catalog of these samples, which are numbered in the order given."""
    if catalog.stored_index is not None:
        indexes = catalog.stored_index[np.asarray(indexes, np.int64)]
    places = None
    if not isinstance(indexes, range) or indexes.step < 0:
        indexes = np.asarray(indexes, np.int64)
        if (np.diff(indexes) < 0).any():
            places = np.argsort(indexes, kind="stable")
            indexes = indexes[places]
    firsts = catalog.first_samples()[catalog.first_chunk].tolist()
    shards, names = [], []
    for shard, name, (first, stop) in zip(
        catalog.shards, catalog.names, itertools.pairwise(firsts), strict=True
    ):
        own = indexes[bisect_left(indexes, first) : bisect_left(indexes, stop)]
        if len(own) or not (len(indexes) or shards):  # a catalog has at least one shard
            own = (
                range(own.start - first, own.stop - first, own.step)
                if isinstance(own, range)
                else own - first
            )
            shards.append(SelectedShard(shard, own))
            names.append(name)
    return ChunkCatalog(shards, names, given_index=places, numbering=catalog.numbering)
