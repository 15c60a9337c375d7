"""Shards that come with a list of where their samples lie, so that counting them needs no scan."""

from abc import abstractmethod
from collections.abc import Iterator

import numpy as np

from ..._errors import FormatError
from ..._validation import DamageError
from .._shards import (
    CHUNK_BYTES,
    EMPTY_CHUNK,
    MAX_CHUNK_SAMPLES,
    Buffer,
    Chunk,
    Cursor,
    Damage,
    Recent,
    Sample,
    Shard,
    Summary,
)

_ENTRIES_AT_ONCE = 2**19


class ListedShard(Shard):
    """Its samples follow one another. The abstract methods may raise DamageError."""

    @abstractmethod
    def _length(self) -> int: ...

    @abstractmethod
    def _read_bounds(self, first: int, last: int) -> np.ndarray:
        """Where each of these samples starts, and where the last of them stops."""

    @abstractmethod
    def _decode(self, record: Buffer) -> Sample: ...

    def _damaged(self, cause: DamageError) -> FormatError:
        return FormatError(f"{self.blob.url} is damaged ({cause}); write or copy it again")

    def _bounds(self, first: int, last: int) -> np.ndarray:
        try:
            if last > self._length():
                raise DamageError("it has fewer samples than its index")
            bounds = self._read_bounds(first, last)
            if bounds.min() < 0 or bounds.max() > self.blob.size:
                raise DamageError("a sample ends after the file does")
            if (np.diff(bounds) < 0).any():
                raise DamageError("its samples' offsets are out of order")
        except DamageError as cause:
            raise self._damaged(cause) from cause
        return bounds

    def _all_stops(self) -> Iterator[np.ndarray]:
        try:
            length = self._length()
        except DamageError as cause:
            raise self._damaged(cause) from cause
        for first in range(0, length, _ENTRIES_AT_ONCE):
            yield self._bounds(first, min(length, first + _ENTRIES_AT_ONCE))[1:]

    def _summarize(self) -> Summary:
        counts = np.zeros(self.chunk_count, np.int64)
        for stops in self._all_stops():
            counts += np.bincount(np.maximum(stops - 1, 0) // CHUNK_BYTES, minlength=len(counts))
        if counts.max() > MAX_CHUNK_SAMPLES:
            raise self._damaged(DamageError("it lists millions of empty samples"))
        return {"counts": counts.tolist()}

    def _chunk_bounds(self, chunk: int) -> np.ndarray:
        counts = self.summary()["counts"]
        first = sum(counts[:chunk])
        return self._bounds(first, first + counts[chunk])

    def _sample(self, record: Buffer, offset: int) -> Sample | Damage:
        try:
            return self._decode(record)
        except DamageError as cause:
            return Damage(offset, str(cause))

    def _load(self, chunk: int, cursor: Cursor | None) -> tuple[Chunk, Cursor | None]:
        if not self.summary()["counts"][chunk]:
            return EMPTY_CHUNK, None
        bounds = self._chunk_bounds(chunk)
        base, stop = int(bounds[0]), int(bounds[-1])
        if stop > self.extent(chunk)[1]:
            raise self._damaged(DamageError("its samples are not where its index has them"))
        data = self._read_on(cursor if cursor and cursor.offset == base else Cursor(base), chunk)
        edges = (bounds - base).data

        def take(ordinals: list[int]) -> list[Sample | Damage]:
            spans = ((edges[at], edges[at + 1]) for at in ordinals)
            return [self._sample(data[start:end], base + start) for start, end in spans]

        return Chunk(len(bounds) - 1, take), Cursor(stop, data[stop - base :])

    def read_as_stored(
        self, chunk: int, ordinals: list[int], recent: Recent
    ) -> list[Sample | Damage]:
        if (bounds := recent.get((self, chunk))) is None:
            bounds = self._chunk_bounds(chunk)
            recent.put((self, chunk), bounds, weight=bounds.nbytes + 1024)
        spans = (bounds[at : at + 2].tolist() for at in ordinals)
        return [self._sample(self.blob.read(start, stop), start) for start, stop in spans]
