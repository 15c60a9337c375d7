"""The iterator over an epoch, which outlives errors and forks."""

import os
from collections.abc import Callable, Generator
from typing import Any, Self


class StreamEndedError(Exception):
    """The stream's thread was stopped because the process is exiting."""


class Pass:
    """Hands out a generator's batches, and starts another where that one cannot go on.

    A generator that has raised is finished, so a loop that tried again would take the error for
    the end of the epoch. One that a fork copied has lost its threads. Each generator from `start`
    goes on after the last batch that was handed out.
    """

    def __init__(self, start: Callable[[], Generator[Any]], on_error: Callable[[], None]) -> None:
        self._start, self._on_error = start, on_error
        self._batches: Any = None
        self._pid, self._is_over = os.getpid(), False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._is_over:
            raise StopIteration
        if self._pid != os.getpid():
            self._batches, self._pid = None, os.getpid()
        if self._batches is not None and self._batches.gi_running:
            raise ValueError(
                "this iterator is already making a batch, in another thread or under a signal "
                "handler; take batches from it one at a time"
            )
        try:
            if self._batches is None:
                self._batches = self._start()
            # Python looks for signals as `next` returns, where Ctrl-C would lose the batch.
            for batch in self._batches:
                return batch
            raise StopIteration
        except StopIteration:
            self._is_over = True
            raise
        except StreamEndedError:
            self._batches = None
            return next(self)
        except BaseException:
            self._batches = None
            self._on_error()
            raise

    def close(self) -> None:
        """Stop reading ahead, as dropping the iterator does."""
        self._batches, self._is_over = None, True
