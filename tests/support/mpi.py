"""Real MPI jobs, with every rank on this host."""

import os
import subprocess
import sys
from pathlib import Path

MPIEXEC = Path(sys.executable).with_name("mpiexec")
# Ranks are started by forking and talk through shared memory, so no other host is looked up.
_ONE_HOST = ("-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1")
_ENVIRONMENT = {"FI_PROVIDER": "shm", "UCX_TLS": "self,sm"}


def start_ranks(commands, *, caches):
    """One rank for each list of Python's arguments, with the cache folder in the same place."""
    launch = [MPIEXEC, *_ONE_HOST]
    for arguments, cache in zip(commands, caches, strict=True):
        launch += ["-n", 1, "-env", "MILLPOND_CACHE_DIR", cache, sys.executable, *arguments, ":"]
    return subprocess.Popen(
        list(map(str, launch[:-1])),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | _ENVIRONMENT,
    )


def finish_ranks(job):
    try:
        stdout, stderr = job.communicate(timeout=200)
    finally:
        job.terminate()  # mpiexec passes it on
    return subprocess.CompletedProcess(job.args, job.returncode, stdout, stderr)


def run_ranks(commands, *, caches):
    return finish_ranks(start_ranks(commands, caches=caches))
