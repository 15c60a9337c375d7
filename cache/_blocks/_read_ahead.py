"""Keeps fetches a bounded way ahead of a reader whose order is known."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Protocol, Self

from .._base import ForkSafeLock
from .._disk import Awaited

_MAX_GAP_BYTES = 2**16  # between spans that share one prefetch
_MAX_STEPS = 2**16

Progress = Callable[[int], None]


class Prefetchable(Protocol):
    """An object whose blocks can be asked for ahead of their use."""

    size: int
    block_size: int

    def block_name(self, index: int, /) -> str: ...
    def prefetch(self, start: int, stop: int, *, progress: Progress | None = None) -> None: ...
    def cancel_prefetch(self) -> None: ...


Span = tuple[Prefetchable, int, int]  # an object, a start and a stop


class ReadAhead:
    """Fetches the spans of numbered steps in order, and keeps their blocks until they are passed.

    The window holds the distinct blocks of the step that was reached and of those after it: up to
    `window_bytes` of them, and at least one unless that is 0. A step is drawn only when the window
    nears it, so `steps` may be endless. `progress` is given byte counts, from any thread, that add
    up to the spans' lengths. Nothing is fetched before the first `reach`.
    """

    def __init__(
        self,
        steps: Iterable[Iterable[Span]],
        window_bytes: int,
        *,
        max_steps: int = _MAX_STEPS,
        progress: Progress | None = None,
    ) -> None:
        self.window_bytes = window_bytes  # may be changed between calls
        self._steps, self._max_steps, self._progress = iter(steps), max_steps, progress
        self._turn = ForkSafeLock()  # guards all of the below
        self._reached, self._drawn = 0, -1
        self._unasked: deque[Span] = deque()  # what is left of the step drawn last
        # The blocks in the window, with the last step that needs each, in the order of those.
        self._blocks: dict[str, tuple[int, int, Prefetchable]] = {}  # step, length and object
        self._order: deque[tuple[int, str]] = deque()
        self._held_bytes = 0
        self._awaited = Awaited(self._blocks)
        self._is_closed = False
        self.has_asked_for_all = False

    def reach(self, step: int) -> None:
        """The reader is about to read this step, and is done with those before it. Never waits."""
        self._reached = max(self._reached, step)
        if self._turn.is_mine() or self._is_closed:
            return
        try:
            if self._turn.acquire(blocking=False):  # else another thread is doing the same
                self._awaited.renew()
                self._release_passed()
                self._fill()
        finally:
            try:  # noqa: SIM105 - Ctrl-C could strike inside `suppress`, before the release
                self._turn.release()
            except RuntimeError:
                pass

    def close(self) -> None:
        """Drop the prefetches that have not started. Safe in a finalizer."""
        self._is_closed, blocks = True, list(self._blocks.values())
        self._blocks.clear()
        for blob in {id(blob): blob for _, _, blob in blocks}.values():
            blob.cancel_prefetch()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _release_passed(self) -> None:
        while self._order and self._order[0][0] < self._reached:
            step, name = self._order.popleft()
            if (block := self._blocks.get(name)) and block[0] == step:
                self._held_bytes -= block[1]
                with suppress(KeyError):  # closed meanwhile
                    del self._blocks[name]
        if not self._order:  # which mends whatever an interrupt left half done
            self._blocks.clear()
            self._held_bytes = 0

    def _fill(self) -> None:
        request: _Request | None = None
        try:
            while not self._is_closed and (self._unasked or self._draw()):
                blob, start, stop = self._unasked.popleft()
                if self._drawn < self._reached or self.window_bytes <= 0:
                    if self._progress:
                        self._progress(stop - start)
                    continue
                cut = self._admit(blob, start, stop)
                if cut > start and not (request and request.extend(blob, start, cut)):
                    earlier, request = request, _Request(blob, start, cut, self._progress)
                    if earlier:
                        earlier.send()
                if cut < stop:
                    self._unasked.appendleft((blob, cut, stop))
                    return
        finally:
            if request:
                request.send()

    def _draw(self) -> bool:
        """Take the next step that has bytes, unless it lies too far ahead."""
        ahead = self._max_steps if self.window_bytes > 0 else 1
        while not self._unasked and self._drawn + 1 < self._reached + ahead:
            if (step := next(self._steps, None)) is None:
                self.has_asked_for_all = True
                break
            self._drawn += 1
            if self._drawn >= self._reached or self._progress:
                spans = ((blob, start, min(stop, blob.size)) for blob, start, stop in step)
                self._unasked.extend(span for span in spans if span[1] < span[2])
        return bool(self._unasked)

    def _admit(self, blob: Prefetchable, start: int, stop: int) -> int:
        """Enter the span's blocks in the window. Returns up to where they fit."""
        unit, step = blob.block_size, self._drawn
        for index in range(start // unit, -(-stop // unit)):
            known = self._blocks.get(name := blob.block_name(index))
            if known and known[0] == step:
                continue
            length = min(unit, blob.size - index * unit)
            if not known and self._blocks and self._held_bytes + length > self.window_bytes:
                return max(start, index * unit)
            self._order.append((step, name))
            self._blocks[name] = step, length, blob
            self._held_bytes += 0 if known else length
        return stop


class RunningTotal:
    """Turns byte counts from many threads into calls of `report(done, total)`."""

    def __init__(self, total: int, report: Callable[[int, int], None] | None) -> None:
        self._done, self._total, self._report, self._lock = 0, total, report, ForkSafeLock()

    def __call__(self, count: int) -> None:
        with self._lock:
            self._done += count
            if self._report:
                self._report(self._done, self._total)


class _Request:
    """Neighbouring spans that go as one prefetch."""

    def __init__(
        self, blob: Prefetchable, start: int, stop: int, progress: Progress | None
    ) -> None:
        self._blob, self._start, self._stop, self._progress = blob, start, stop, progress
        self._span_bytes, self._arrived_bytes = stop - start, 0

    def extend(self, blob: Prefetchable, start: int, stop: int) -> bool:
        gap = min(_MAX_GAP_BYTES, blob.block_size - 1)  # so that it holds no block of its own
        if blob is not self._blob or not self._start <= start <= self._stop + gap:
            return False
        self._stop, self._span_bytes = max(self._stop, stop), self._span_bytes + stop - start
        return True

    def send(self) -> None:
        self._blob.prefetch(self._start, self._stop, progress=self._progress and self._report)

    def _report(self, count: int) -> None:
        """In proportion, since the range has gaps and overlaps that the spans do not."""
        assert self._progress
        before = self._arrived_bytes
        self._arrived_bytes = after = before + count
        length = self._stop - self._start
        self._progress(self._span_bytes * after // length - self._span_bytes * before // length)
