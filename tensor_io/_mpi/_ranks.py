"""The ranks of an MPI job, which work in step and fail together."""

import os
import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import inf
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...cache._base import import_extra

Value = TypeVar("Value")

_MESSAGE_VALUES = 2**24  # MPI before version 4 counts in 32 bits
_BUSY_SECONDS, _NAP_SECONDS = 0.002, 0.0005


class _Failure(NamedTuple):
    kinds: list[type[Exception]]  # the error's classes that every rank has, most exact first
    message: str

    @classmethod
    def of(cls, error: Exception) -> "_Failure":
        kinds = [
            kind
            for kind in type(error).__mro__
            if issubclass(kind, Exception)
            and kind.__module__.partition(".")[0] in ("builtins", "millpond")
        ]
        return cls(kinds, str(error) or type(error).__name__)

    def error(self, prefix: str) -> Exception:
        for kind in self.kinds:
            with suppress(TypeError):  # it takes other arguments than a message
                return kind(prefix + self.message)
        raise AssertionError("Exception itself takes a message")


class Ranks:
    """Every method is collective: all ranks call it, in the same order.

    Each begins with a roll call, which a rank that has failed inside `together` answers with its
    error. So no rank waits for one that will never come.
    """

    def __init__(self, comm: Any, *, patience_seconds: float = inf) -> None:
        """A rank that has failed waits `patience_seconds` at most to tell the others."""
        self._mpi = import_extra("mpi4py.MPI", extra="mpi", purpose="working across ranks")
        if not isinstance(comm, self._mpi.Intracomm) or not comm:
            raise TypeError(f"comm is {comm!r:.80}; give a communicator such as MPI.COMM_WORLD")
        self._comm, self._patience_seconds = comm, patience_seconds
        self.rank: int = comm.Get_rank()
        self.size: int = comm.Get_size()
        self.common_error: Exception | None = None  # the latest that was raised on every rank
        self._unanswered: object = None  # a roll call's buffers, which MPI may yet write to

    @classmethod
    def of(cls, comm: Any) -> "Ranks | None":
        """None for a process on its own."""
        ranks = comm if comm is None or isinstance(comm, cls) else cls(comm)
        return ranks if ranks and ranks.size > 1 else None

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the body raises on any rank, it raises on all, with the lowest such rank's error."""
        try:
            yield
        except Exception as error:
            if error is not self.common_error and not self._unanswered:
                self._call_roll(_Failure.of(error), cause=error)
            raise
        self.gather(None)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value."""
        return self._call_roll(value)

    def broadcast(self, value: Any = None) -> Any:
        """Rank 0's value."""
        return self._call_roll(None if self.rank else value)[0]

    def add_up(self, array: np.ndarray) -> None:
        """Replace a contiguous array by the sum of all the ranks'."""
        for part in self._messages(array):
            self._finish(self._comm.Iallreduce(self._mpi.IN_PLACE, part))

    def copy_first(self, array: np.ndarray) -> None:
        """Replace a contiguous array by rank 0's."""
        for part in self._messages(array):
            self._finish(self._comm.Ibcast(part))

    def _messages(self, array: np.ndarray) -> list[np.ndarray]:
        assert array.flags.c_contiguous
        self.gather(None)
        flat = array.reshape(-1)
        return [flat[at : at + _MESSAGE_VALUES] for at in range(0, flat.size, _MESSAGE_VALUES)]

    def _call_roll(self, value: Any, *, cause: Exception | None = None) -> list[Any]:
        own = b"" if value is None else pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        own_size, sizes = np.array([len(own)], np.int64), np.empty(self.size, np.int64)
        request = self._comm.Iallgather(own_size, sizes)
        self._unanswered = request, own_size, sizes
        if not _wait_gently(request, self._patience_seconds if cause else inf):
            return []
        joined = np.empty(sizes.sum(), np.uint8)
        if joined.size:
            self._finish(self._comm.Iallgatherv(own, (joined, sizes.tolist(), self._mpi.BYTE)))
        self._unanswered = None
        parts = np.split(joined, sizes.cumsum()[:-1])
        values = [pickle.loads(part.data) if part.size else None for part in parts]
        for rank, failure in enumerate(values):
            if isinstance(failure, _Failure):
                is_general = all(isinstance(it, _Failure) and it == failure for it in values)
                self.common_error = failure.error("" if is_general else f"rank {rank}: ")
                raise self.common_error from cause
        return values

    def _finish(self, request: Any) -> None:
        """All ranks are known to be here, and the data moves only while they keep asking."""
        while not request.Test():
            os.sched_yield()


def _wait_gently(request: Any, seconds: float) -> bool:
    """MPI's own waits spin, on cores that a slower rank or this one's fetches need."""
    started = time.monotonic()
    while not request.Test():
        if (waited := time.monotonic() - started) > seconds:
            return False
        if waited < _BUSY_SECONDS:
            os.sched_yield()
        else:
            time.sleep(_NAP_SECONDS)
    return True
