"""When a scattered read fetches pages rather than whole blocks.

A page is a small block of the same object. Page sizes are powers of two, chosen by the length of
the read, so that a read takes a few files and one request. Like `_pacing`, this is plain
arithmetic, which `millpond tune` replays.
"""

from collections.abc import Callable
from typing import NamedTuple

MIN_PAGE_BYTES = 2**14
# Up to these sizes, the wait for a reply outweighs its transfer, and pages would save nothing.
_SMALL_BLOCK_BYTES, _SMALL_OBJECT_BYTES = 2**20, 2**19
_LEAST_PAGES = 3  # in a read. With up to twice as many, and one more at an edge, they fit a request
_LONG_READ_BLOCKS = 4  # such a read wastes little on whole blocks at its ends
_HEADER_BYTES = 2**12  # a longer read at the very start is the beginning of a stream
_SMALL_READ_BYTES, _RUN_GROWTH, _STREAM_BYTES = 2**16, 4, 2**18
_DENSE_MISSES = 6  # in one block
_LEAST_RETURNS = 8
_MAX_COUNTED_BLOCKS = 2**12

Has = Callable[[int, int], bool]  # whether a block or page, by its size and index, needs no fetch


class Stretch(NamedTuple):
    """Bytes that come from blocks or pages of one size."""

    unit: int
    start: int
    stop: int
    is_missing: bool = False

    @property
    def indexes(self) -> range:
        return range(self.start // self.unit, -(-self.stop // self.unit))


def has_pages(size: int, block_size: int) -> bool:
    return size > _SMALL_OBJECT_BYTES and block_size > _SMALL_BLOCK_BYTES


class PagePlanner:
    """Plans one process's reads of one object, and learns from their misses if they are dense.

    Threads share it without a lock, since a lost update only delays a change of plan.
    """

    def __init__(self, size: int, block_size: int) -> None:
        self._size, self._block_size = size, block_size
        bits = range(MIN_PAGE_BYTES.bit_length() - 1, (block_size // 4).bit_length())
        self._page_sizes = [2**it for it in bits]
        self._misses: dict[int, int] = {}  # by block
        self._dense_blocks = range(0)
        # Misses that went back to a block with an earlier one, as random reads do and scans do not.
        self._returns, self._is_random = 0, False
        # The latest misses that each began where the one before had fetched to.
        self._run, self._run_misses = range(0), 0
        self._latest_miss = -1

    def plan(self, start: int, stop: int, has: Has) -> list[Stretch]:
        """Stretches that cover the range, in order. The last may go on, to be fetched ahead."""
        stretches = self._look_up(start, stop, has)
        if not (gaps := [it for it in stretches if it.is_missing]):
            return stretches
        first, last = gaps[0].start, gaps[-1].stop
        if not 0 <= first - self._run.stop < MIN_PAGE_BYTES:
            self._run, self._run_misses = range(first, self._run.stop), 0
        run_bytes = max(first - self._run.start, 0)
        if start == 0 and stop >= _HEADER_BYTES:
            run_bytes, self._run_misses = _STREAM_BYTES, 2
        is_stream = self._run_misses >= 2 and run_bytes >= _STREAM_BYTES
        is_long = stop - start >= _LONG_READ_BLOCKS * self._block_size
        if not (is_stream or is_long or self._is_dense(first)):
            if last == stop and (self._run_misses >= 2 or stop - start < _SMALL_READ_BYTES):
                ahead = min(first + _RUN_GROWTH * run_bytes, self._size)
                stretches[-1] = stretches[-1]._replace(
                    stop=max(stop, min(ahead, stop + 2 * _STREAM_BYTES))
                )
            stretches = _joined([self._in_pages(it) for it in stretches])
            stretches = [
                it if it.unit else it._replace(unit=self._page_size(it)) for it in stretches
            ]
        stretches = _joined(stretches)
        final = next(it for it in reversed(stretches) if it.is_missing)
        self._run = range(self._run.start, final.indexes.stop * final.unit)
        self._run_misses += 1
        return stretches

    def _look_up(self, start: int, stop: int, has: Has) -> list[Stretch]:
        """For each block: all of it, or else the pages that are there and the gap after them."""
        block_size, stretches = self._block_size, list[Stretch]()
        sizes = [self._page_size(Stretch(0, start, stop)), *reversed(self._page_sizes)]
        for index in Stretch(block_size, start, stop).indexes:
            at, end = max(start, index * block_size), min(stop, (index + 1) * block_size)
            if has(block_size, index):
                stretches.append(Stretch(block_size, at, end))
                continue
            while at < end and (size := next((it for it in sizes if has(it, at // it)), 0)):
                sizes[0] = size
                stretches.append(Stretch(size, at, at := min(end, (at // size + 1) * size)))
            if at < end:
                stretches.append(Stretch(block_size, at, end, is_missing=True))
        return stretches if any(it.is_missing for it in stretches) else _joined(stretches)

    def _in_pages(self, stretch: Stretch) -> Stretch:
        """A gap of well under a block gets the unit 0, until it is joined to its neighbour."""
        length = min(self._block_size, self._size - stretch.indexes.start * stretch.unit)
        is_small = stretch.is_missing and 3 * (stretch.stop - stretch.start) < 2 * length
        return stretch._replace(unit=0) if is_small else stretch

    def _page_size(self, stretch: Stretch) -> int:
        most = (stretch.stop - stretch.start) // _LEAST_PAGES
        return max((it for it in self._page_sizes if it <= most), default=MIN_PAGE_BYTES)

    def _is_dense(self, start: int) -> bool:
        """Counts a miss. Each costs a round trip, so that a few cost more than the whole block."""
        index, misses, dense = start // self._block_size, self._misses, self._dense_blocks
        if self._is_random or index in dense:
            return True
        if len(misses) >= _MAX_COUNTED_BLOCKS:
            misses.clear()
            self._returns = 0
        if start == self._latest_miss:  # threads that want the same bytes make one miss
            return False
        self._latest_miss = start
        misses[index] = count = misses.get(index, 0) + 1
        self._returns += count > 1 and start < self._run.stop - self._block_size
        self._is_random = self._returns >= max(_LEAST_RETURNS, len(misses) // 2)
        if count > _DENSE_MISSES:  # a scan that stays dense is trusted for twice as long each time
            length = 2 * len(dense) if dense and index == dense.stop else 1
            self._dense_blocks = range(index, index + length)
        return self._is_random or count > _DENSE_MISSES


def _joined(stretches: list[Stretch]) -> list[Stretch]:
    joined = stretches[:1]
    for stretch in stretches[1:]:
        if (last := joined[-1]).unit == stretch.unit:
            joined[-1] = Stretch(
                stretch.unit, last.start, stretch.stop, last.is_missing or stretch.is_missing
            )
        else:
            joined.append(stretch)
    return joined
