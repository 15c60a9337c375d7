"""How a read may use memory: shared, private or copied, and alone or with its neighbours."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from ....fs._objects import Blob

_MAX_GAP_BYTES = 2**12  # room for padding and a zip member's header
_MIN_RUN_BYTES = 2**20
_ALIGNMENT = 64


class Span(NamedTuple):
    """Bytes of a blob that a read will need."""

    blob: Blob
    start: int
    stop: int

    def prefetch(self) -> None:
        self.blob.prefetch(self.start, self.stop)


class Access:
    """A `writable` array is copy-on-write where it is mapped. A `copy` is backed by no file."""

    def __init__(self, *, writable: bool = False, copy: bool = False) -> None:
        self.writable, self.copy = writable, copy

    def map(self, blob: Blob, start: int, stop: int) -> memoryview:
        return blob.map(start, stop, writable=self.writable)


SHARED, PRIVATE, COPY = Access(), Access(writable=True), Access(copy=True)


class BatchAccess(Access):
    """Cuts neighbouring tensors from one mapping, for one thread.

    That saves a system call or ten for each tensor, and lets blocks be verified whole.
    """

    def __init__(self, like: Access, spans: Iterable[Span]) -> None:
        super().__init__(writable=like.writable, copy=like.copy)
        self._runs: dict[int, list[_SharedMapping]] = {}
        for blob, start, stop in sorted(spans, key=lambda span: span.start):
            runs = self._runs.setdefault(id(blob), [])
            if runs and start <= runs[-1].stop + _MAX_GAP_BYTES:
                runs[-1].stop = max(runs[-1].stop, stop)
            else:
                runs.append(_SharedMapping(start - start % _ALIGNMENT, stop))

    def map(self, blob: Blob, start: int, stop: int) -> memoryview:
        runs = self._runs.get(id(blob), [])
        count = bisect_right(runs, start, key=lambda run: run.start)
        run = runs[count - 1] if count else None
        if not run or stop > run.stop or run.stop - run.start < _MIN_RUN_BYTES:
            return super().map(blob, start, stop)
        if self.writable and not run.claim(start, stop):  # tied tensors must not share writes
            return super().map(blob, start, stop)
        if run.view is None:
            run.view = super().map(blob, run.start, run.stop)
        return run.view[start - run.start : stop - run.start]


class _SharedMapping:
    def __init__(self, start: int, stop: int) -> None:
        self.start, self.stop = start, stop
        self.view: memoryview | None = None
        self._claimed: list[int] = []  # the starts and stops, in turn, of what was handed out

    def claim(self, start: int, stop: int) -> bool:
        """Take a range, unless part of it is taken."""
        at = bisect_right(self._claimed, start)
        if at % 2 or (at < len(self._claimed) and self._claimed[at] < stop):
            return False
        self._claimed[at:at] = start, stop
        return True
