"""Keeps fetches a bounded distance ahead of a reader whose order is known."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping

from .._layout import Span

ByteProgress = Callable[[int, int], None]  # (done, total)


class ReadAhead:
    """Requests `spans` in order, up to `window_bytes` past the last tensor that was reached."""

    def __init__(
        self,
        spans: Mapping[str, Iterable[Span]],
        *,
        window_bytes: int,
        progress: ByteProgress | None = None,
    ) -> None:
        self._waiting: deque[Span] = deque()
        self._starts: dict[str, int] = {}  # bytes that come before each tensor
        self.total_bytes = self._requested_bytes = self._done_bytes = 0
        for name, tensor_spans in spans.items():
            self._starts[name] = self.total_bytes
            for span in tensor_spans:
                self._append(span)
        self._window_bytes, self._progress = window_bytes, progress
        self._requesting = threading.Lock()  # guards _waiting and _requested_bytes
        self._counting = threading.Lock()  # guards _done_bytes
        self._request_until(window_bytes)

    def reach(self, name: str) -> None:
        """Say that the reader is about to read this tensor, and is done with those before it."""
        if name in self._starts:
            self._request_until(self._starts[name] + self._window_bytes)

    def _append(self, span: Span) -> None:
        blob, start, stop = span
        last = self._waiting[-1] if self._waiting else None
        # A gap of less than a block holds no block of its own, so joining fetches nothing extra.
        if last and last.blob is blob and last.start <= start < last.stop + blob.block_size:
            self._waiting.pop()
            self.total_bytes -= last.stop - last.start
            start, stop = last.start, max(stop, last.stop)
        self._waiting.append(Span(blob, start, stop))
        self.total_bytes += stop - start

    def _request_until(self, limit: int) -> None:
        # Never waits: whoever holds the lock is doing the same, or was lost in a fork.
        if not self._requesting.acquire(blocking=False):
            return
        try:
            passed = limit - self._window_bytes
            while self._waiting and self._requested_bytes < limit:
                blob, start, stop = self._waiting.popleft()
                # A tensor larger than the window fetched its own tail, which may be evicted by now.
                is_passed = self._requested_bytes < passed
                cut = min(stop, start + (passed if is_passed else limit) - self._requested_bytes)
                if cut < stop:
                    self._waiting.appendleft(Span(blob, cut, stop))
                self._requested_bytes += cut - start
                if is_passed:
                    self._count(cut - start)
                else:
                    blob.prefetch(start, cut, progress=self._count if self._progress else None)
        finally:
            self._requesting.release()

    def _count(self, arrived_bytes: int) -> None:
        if self._progress:
            with self._counting:
                self._done_bytes += arrived_bytes
                self._progress(self._done_bytes, self.total_bytes)
