"""The order of an epoch. Saved states refer to it, so any change here needs a new state version.

It depends on the seed, the epoch and the shards, and on no cache setting:

1. Shards are cut into strands (runs of chunks that are read in turn), which are shuffled.
2. Each rank takes an equal stretch of them.
3. A rank reads several strands side by side, and groups their chunks into windows.
4. The samples of each window are shuffled.

Only step 2 needs to know how many samples there are, so a single rank can start without that.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._shards import CHUNK_BYTES, ChunkCatalog, each_header
from ._shuffle import derive_key, permutation, permuted_range, scramble

MIN_WINDOW_BYTES = 2**20
MAX_WINDOW_BYTES = 64 * 2**20  # unless the user asks for more
MIN_WINDOW_CHUNKS = 4
WINDOWS_PER_EPOCH = 8  # where the bounds above allow: a start or a resume fetches one window
MAX_STRAND_CHUNKS = 16  # a cut costs one block read twice
MAX_SHARDS_TO_CUT = 64  # more than these are varied enough as they are
UNKNOWN = -1
_POSITIONS_AT_ONCE = 2**16

# Samples `first` to `stop` of a chunk. `turn` is its place among the shuffled strands, and
# `continues` says that the same reader goes on to the shard's next chunk.
_NUMBERS = ("shard", "chunk", "first", "stop", "weight", "strand", "turn")
PIECE = np.dtype([*((name, np.int64) for name in _NUMBERS), ("continues", bool)])


class Window(NamedTuple):
    """Pieces whose samples are shuffled together, and the positions wanted of that shuffle."""

    pieces: np.ndarray
    start: int = 0
    stop: int | None = None

    @property
    def length(self) -> int:
        """Needs counted pieces."""
        return (int(_sizes(self.pieces).sum()) if self.stop is None else self.stop) - self.start

    def cut(self, start: int, stop: int) -> "Window":
        return Window(self.pieces, self.start + start, self.start + stop)


class Share(NamedTuple):
    """Samples still to be read: first windows that are formed already, then loose pieces."""

    formed: list[Window]
    pieces: np.ndarray

    @property
    def length(self) -> int:
        return sum(window.length for window in self.formed) + int(_sizes(self.pieces).sum())


@dataclass(frozen=True)
class Order:
    catalog: ChunkCatalog
    seed: int
    epoch: int
    shuffle: bool
    shuffle_bytes: int | None

    def everything(self, *, counted: bool) -> Share:
        """The whole epoch. Unless `counted`, each piece's `stop` is UNKNOWN."""
        catalog = self.catalog
        pieces = np.zeros(len(catalog.weights), PIECE)
        pieces["shard"], pieces["chunk"] = catalog.shard_of, catalog.chunk_of
        pieces["stop"] = catalog.counts() if counted else UNKNOWN
        pieces["weight"] = catalog.weights
        pieces["strand"] = np.cumsum(self._strand_starts()) - 1
        if self.shuffle:
            places = permutation(int(pieces["strand"][-1]) + 1, self._key("strands"))
            pieces = pieces[np.argsort(places[pieces["strand"]], kind="stable")]
        pieces["turn"] = np.arange(len(pieces))
        if catalog.weights.sum() <= MIN_WINDOW_BYTES:  # ranks may as well share one full shuffle
            return Share([Window(pieces)], pieces[:0])
        return Share([], pieces)

    def _key(self, *purpose: object) -> int:
        return derive_key(self.seed, self.epoch, *purpose)

    def _strand_starts(self) -> np.ndarray:
        shards, starts = self.catalog.shards, self.catalog.chunk_of == 0
        if not self.shuffle or len(shards) > MAX_SHARDS_TO_CUT or starts.all():
            return starts
        length = MAX_STRAND_CHUNKS
        if len(shards) < MIN_WINDOW_CHUNKS:
            length = min(length, max(1, len(starts) // MIN_WINDOW_CHUNKS))
        phases = scramble(np.arange(len(shards)), self._key("cuts")) % np.uint64(length)
        for number, entries in enumerate(each_header(shards, lambda each: each.entry_chunks())):
            chunks = np.array(entries, np.int64)
            stretches = (chunks + int(phases[number])) // length
            starts[self.catalog.first_chunk[number] + chunks[1:][np.diff(stretches) > 0]] = True
        return starts

    def window_bytes(self, total_bytes: int) -> int:
        if not self.shuffle:
            return CHUNK_BYTES
        usual = min(MAX_WINDOW_BYTES, max(MIN_WINDOW_BYTES, total_bytes // WINDOWS_PER_EPOCH))
        return self.shuffle_bytes or usual

    def windows(self, share: Share) -> list[Window]:
        pieces = share.pieces.copy()
        if not len(pieces):
            return share.formed
        follows = (np.diff(pieces["strand"]) == 0) & (np.diff(pieces["chunk"]) == 1)
        pieces["continues"] = np.append(follows, False)
        total = int(pieces["weight"].sum())
        count = -(-total // self.window_bytes(total))
        if self.shuffle:
            lanes = max(MIN_WINDOW_CHUNKS, self.window_bytes(total) // CHUNK_BYTES)
            pieces = _interleave(pieces, lanes)
            count = max(1, min(count, len(pieces) // MIN_WINDOW_CHUNKS))
        middles = np.cumsum(pieces["weight"]) - pieces["weight"] // 2 - 1
        cuts = np.flatnonzero(np.diff(middles // -(-total // count))) + 1
        return [*share.formed, *map(Window, np.split(pieces, cuts))]

    def positions(self, window: Window, sizes: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """The window's samples in order, as pieces' numbers and places in those pieces' chunks."""
        edges = np.concatenate(([0], np.cumsum(sizes)))
        size, lead = int(edges[-1]), window.pieces[0]
        key = self._key("window", *(int(lead[name]) for name in ("shard", "chunk", "first")))
        end = size if window.stop is None else window.stop
        for start in range(window.start, end, _POSITIONS_AT_ONCE):
            stop = min(end, start + _POSITIONS_AT_ONCE)
            picks = (
                permuted_range(size, key, start, stop) if self.shuffle else np.arange(start, stop)
            )
            owners = edges.searchsorted(picks, "right") - 1
            yield owners, picks - edges[owners] + window.pieces["first"][owners]

    def left_after(self, shares: Sequence[Share], taken: Sequence[int]) -> Share:
        """What is left, of all ranks together, once each has taken so many samples of its share."""
        formed: list[Window] = []
        loose = [np.zeros(0, PIECE)]
        for share, count in zip(shares, taken, strict=True):
            windows = self.windows(share)
            current, skip = locate(windows, count)
            fresh = max(len(share.formed), current + bool(skip))
            for window in windows[current:fresh]:
                formed.append(window.cut(skip, window.length))
                skip = 0
            loose += [window.pieces for window in windows[fresh:]]
        return _gathered(formed, loose)

    def stretch(self, share: Share, start: int, stop: int) -> Share:
        """The samples that a single rank reads between these counts."""
        if not self.shuffle or (start, stop) == (0, share.length):
            return _cut_at(share, [start, stop])[0]
        formed: list[Window] = []
        loose, edge = [np.zeros(0, PIECE)], 0
        for number, window in enumerate(self.windows(share)):
            low, high = max(0, start - edge), min(stop - edge, length := window.length)
            edge += length
            if high - low == length and number >= len(share.formed):
                loose.append(window.pieces)
            elif low < high:
                formed.append(window.cut(low, high))
        return _gathered(formed, loose)


def _gathered(formed: list[Window], loose: list[np.ndarray]) -> Share:
    pieces = np.concatenate(loose)
    pieces["continues"] = False
    return Share(formed, pieces[np.lexsort((pieces["first"], pieces["turn"]))])


def locate(windows: Sequence[Window], count: int) -> tuple[int, int]:
    """The window that comes after `count` samples, and how many of them are its own."""
    for number, window in enumerate(windows):
        if count < (length := window.length):
            return number, count
        count -= length
    return len(windows), 0


def divide(share: Share, world_size: int) -> list[Share]:
    """Equal stretches. Where the samples do not divide evenly, the first ranks get one more."""
    if world_size == 1:
        return [share]
    each, extra = divmod(share.length, world_size)
    return _cut_at(share, [rank * each + min(rank, extra) for rank in range(world_size + 1)])


def _cut_at(share: Share, bounds: Sequence[int]) -> list[Share]:
    formed_edges = np.cumsum([0, *(window.length for window in share.formed)])
    piece_edges = formed_edges[-1] + np.concatenate(([0], np.cumsum(_sizes(share.pieces))))
    shares = []
    for start, stop in itertools.pairwise(bounds):
        formed = []
        for number in range(*_overlapping(formed_edges, start, stop)):
            low, high = formed_edges[number : number + 2].tolist()
            formed.append(share.formed[number].cut(max(start, low) - low, min(stop, high) - low))
        low, high = _overlapping(piece_edges, start, stop)
        pieces = share.pieces[low:high].copy()
        if len(pieces):
            pieces["first"][0] += max(0, start - piece_edges[low])
            pieces["stop"][-1] -= max(0, piece_edges[high] - stop)
        shares.append(Share(formed, pieces))
    return shares


def _overlapping(edges: np.ndarray, start: int, stop: int) -> tuple[int, int]:
    """The run of intervals between `edges` that meets the range."""
    start, stop = max(start, edges[0]), min(stop, edges[-1])
    if start >= stop:
        return 0, 0
    return int(edges.searchsorted(start, "right")) - 1, int(edges.searchsorted(stop))


def _sizes(pieces: np.ndarray) -> np.ndarray:
    return pieces["stop"] - pieces["first"]


def _interleave(pieces: np.ndarray, lanes: int) -> np.ndarray:
    """Read about `lanes` strands at a time, each at a pace that makes them end together."""
    starts = np.flatnonzero(np.append(True, ~pieces["continues"][:-1]))
    lengths = np.diff(starts, append=len(pieces))
    strand = np.repeat(np.arange(len(starts)), lengths)
    step = np.arange(len(pieces)) - starts[strand]
    groups = max(1, (len(starts) + lanes // 2) // lanes)
    progress = ((2 * step + 1) << 31) // lengths[strand]
    return pieces[np.lexsort((progress, strand * groups // len(starts)))]
