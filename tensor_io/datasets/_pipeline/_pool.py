"""Forked processes that run one function, with the results in order."""

import itertools
import os
import pickle
import random
import signal
import sys
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn, Self

from ....cache._base import Task, Workers

_JOBS_AHEAD = 2  # for each process


class Pool:
    """With no processes, `map` calls the function here, as each result is asked for.

    The processes are forked, so the function may be a lambda, and they may start in a DataLoader's
    worker, which `multiprocessing` refuses. They hold nothing that a kill would lose.
    """

    def __init__(self, function: Callable[[Any], Any], processes: int) -> None:
        self._function = function
        self._members: list[tuple[Connection, Workers]] = []
        pids: list[int] = []
        self._stop = weakref.finalize(self, _kill, pids, os.getpid())
        self._stop.atexit = False  # they leave by themselves, and a later handler may need them
        for _ in range(processes):
            ours, theirs = Pipe()
            parent = os.getpid()
            _flush()
            if not (pid := os.fork()):
                _serve(function, theirs, parent, [ours, *(end for end, _ in self._members)])
            pids.append(pid)
            theirs.close()
            self._members.append((ours, Workers(1)))
        self._turns = itertools.cycle(self._members)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()
        for _, thread in self._members:
            thread.close()

    @property
    def is_parallel(self) -> bool:
        return bool(self._members)

    def map(self, jobs: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
        """Each job is a tag, which stays here, and an argument. Gives each tag with its result.

        An error, also one from `jobs`, comes after the results before it.
        """
        if not self._members:
            yield from ((tag, self._function(argument)) for tag, argument in jobs)
            return
        pending: deque[tuple[Any, Task[bytes]]] = deque()
        jobs, failure = iter(jobs), None
        while True:
            while not failure and len(pending) < _JOBS_AHEAD * len(self._members):
                try:
                    tag, argument = next(jobs)
                    pending.append((tag, self._submit(argument)))
                except Exception as error:
                    failure = error
            if not pending:
                break
            tag, task = pending.popleft()
            result, error = pickle.loads(task.result())
            if error is not None:
                raise error
            yield tag, result
        if failure and not isinstance(failure, StopIteration):
            raise failure

    def _submit(self, argument: object) -> "Task[bytes]":
        connection, thread = next(self._turns)
        return thread.submit(partial(_exchange, connection, pickle.dumps(argument, -1)))


def _exchange(connection: Connection, job: bytes) -> bytes:
    try:
        connection.send_bytes(job)
        return connection.recv_bytes()
    except (EOFError, OSError):
        raise ChildProcessError(
            "a loader's worker has died; it may have run out of memory, or a transform may have "
            "crashed it. Try fewer workers, or workers=0 to see the cause"
        ) from None


def _flush() -> None:
    """So that what a transform prints comes out, and only once."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _kill(pids: list[int], parent: int) -> None:
    if os.getpid() == parent:
        for pid in pids:
            with suppress(ChildProcessError, ProcessLookupError):
                if not os.waitpid(pid, os.WNOHANG)[0]:
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)


def _serve(
    function: Callable[[Any], Any], connection: Connection, parent: int, others: list[Connection]
) -> NoReturn:
    try:
        for end in others:
            end.close()
        _set_up_worker()
        while os.getppid() == parent:  # a later fork may hold the other end open
            if connection.poll(1):
                outcome = _outcome(function, connection.recv_bytes())
                _flush()
                connection.send_bytes(outcome)
    finally:
        os._exit(0)


def _set_up_worker() -> None:
    """The parent's handlers and random numbers are not this process's."""
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.set_wakeup_fd(-1)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
        torch.default_generator.manual_seed(random.getrandbits(63))


def _outcome(function: Callable[[Any], Any], job: bytes) -> bytes:
    try:
        return pickle.dumps((function(pickle.loads(job)), None), -1)
    except Exception as error:
        return pickle.dumps((None, portable(error)), -1)


def portable(error: Exception) -> Exception:
    """The error with its traceback as a note, or a stand-in if it does not survive pickling."""
    text = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"In a loader's worker:\n{text}")
    return error
