"""Joins the MPI job that started this process, if one did."""

import fcntl
import os
import signal
import socket
import stat
import sys
import termios
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from ._failures import print_traceback_if_wanted, report

if TYPE_CHECKING:
    from ..tensor_io._mpi import Ranks

_PATIENCE_SECONDS = 5.0
_LAUNCHER_SECONDS = 10.0
_STDERR = 2


class Job(NamedTuple):
    ranks: "Ranks | None" = None  # None for a process on its own
    local_rank: int = 0  # among the ranks on this host


@contextmanager
def joined_job() -> Iterator[Job]:
    """An error on any rank ends them all, and is reported once."""
    if _launched_ranks() <= 1:
        yield Job()
        return
    from ..tensor_io._mpi import Ranks

    world = _start_mpi()
    if world.size == 1:
        raise ValueError(
            "this is one of several ranks, but mpi4py's MPI library sees no others; "
            "use the mpiexec that came with that library"
        )
    ranks = Ranks(world, patience_seconds=_PATIENCE_SECONDS)
    try:
        with ranks.together():
            yield Job(ranks, _share_host(ranks))
    except BaseException as error:
        if error is not ranks.common_error:  # the others are busy, or stuck, and do not know
            report(error, rank=ranks.rank)
            _wait_until_launcher_has_read_stderr()
            world.Abort(1)
        if not ranks.rank:
            raise
        if error.__cause__:  # it began on this rank, and rank 0 has only its message
            print_traceback_if_wanted(error.__cause__)
        # Rank 0 gives the job's status. Another here could have it killed before it has said why.
        sys.exit(0)


def _wait_until_launcher_has_read_stderr() -> None:
    """At an abort, mpiexec drops whatever is still in a rank's pipe."""
    if not stat.S_ISFIFO(os.fstat(_STDERR).st_mode):
        return
    deadline = time.monotonic() + _LAUNCHER_SECONDS
    while any(fcntl.ioctl(_STDERR, termios.FIONREAD, bytes(4))) and time.monotonic() < deadline:
        time.sleep(0.005)


def _start_mpi() -> Any:
    from ..cache._base import import_extra

    try:
        return import_extra("mpi4py.MPI", extra="mpi", purpose="running under mpiexec").COMM_WORLD
    except (ImportError, RuntimeError) as error:  # the latter if there is no MPI library
        # MPICH lets others wait forever for a rank that exits before it joins, unless by signal.
        if (rank := os.environ.get("PMI_RANK", "")).isdecimal():
            report(error, rank=int(rank))
            signal.raise_signal(signal.SIGTERM)
        raise


def _launched_ranks() -> int:
    names = ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE"]  # from MPICH and its kin, and from Open MPI
    if "PMIX_RANK" in os.environ:
        names.append("SLURM_STEP_NUM_TASKS")
    return next((int(size) for name in names if (size := os.environ.get(name, "")).isdecimal()), 1)


def _share_host(ranks: "Ranks") -> int:
    """Divides the threads between the ranks that have the same cores. Returns the local rank."""
    from ..engine.kernels.cpu._threads import thread_count

    host = socket.gethostname()
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    places = ranks.gather((host, cores))
    os.environ.setdefault(
        "OMP_NUM_THREADS", str(max(thread_count() // places.count((host, cores)), 1))
    )
    thread_count.cache_clear()
    return sum(other == host for other, _ in places[: ranks.rank])
