"""An open file of the mount, which the kernel reads from many threads and a little out of order."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from ..._fsspec import CachedFile

_NEAR_BYTES = 2**22  # more than the kernel has on its way for one reader
_MAX_RUNS, _REMEMBERED_READS = 16, 64


@dataclass(slots=True)
class _Run:
    """Reads that follow one another."""

    file: CachedFile
    position: int
    turn: threading.Lock = field(default_factory=threading.Lock)


class OpenFile:
    """Each run has a file of its own, so that runs neither wait for one another nor spoil one
    another's read-ahead. Scattered reads take whichever spare file is free."""

    def __init__(self, opener: Callable[[], CachedFile]) -> None:
        self._opener = opener
        self._lock = threading.Lock()  # guards all of the below, and the runs' positions
        self._runs: list[_Run] = []  # the least recently used first
        self._spare = [opener()]
        self._scattered_ends = deque([0], _REMEMBERED_READS)

    def read_into(self, start: int, out: memoryview) -> int:
        with self._lock:
            run = self._run_at(start, start + len(out))
            file = run.file if run else self._take_spare()
        if run:
            with run.turn:
                file.seek(start)
                return file.readinto(out)
        try:
            file.seek(start)
            return file.readinto(out)
        finally:
            with self._lock:
                self._spare.append(file)

    def _run_at(self, start: int, stop: int) -> _Run | None:
        runs = self._runs
        at = min(range(len(runs)), key=lambda at: abs(runs[at].position - start), default=None)
        if at is not None and abs(runs[at].position - start) <= _NEAR_BYTES:
            run = runs.pop(at)
        elif start in self._scattered_ends:
            run = runs.pop(0) if len(runs) >= _MAX_RUNS else _Run(self._take_spare(), stop)
        else:
            self._scattered_ends.append(stop)
            return None
        run.position = stop
        runs.append(run)
        return run

    def _take_spare(self) -> CachedFile:
        return self._spare.pop() if self._spare else self._opener()

    def close(self) -> None:
        for file in [*self._spare, *(run.file for run in self._runs)]:
            file.close()
