"""Looking at a cache folder from outside, and reading through it from other processes."""

import os
import random
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import fsspec

KIB, MIB = 2**10, 2**20


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def cached(url, **settings):
    """The filesystem and path for `millpond::url`."""
    return fsspec.url_to_fs(f"millpond::{url}", millpond=settings)


def block_files(cache_dir):
    return sorted(cache_dir.glob("v1/entries/b-*"), key=lambda path: int(path.name.split("-")[2]))


def statuses(folder):
    """The `lstat` of all that is in a folder, by path. Workers may be removing their drafts."""
    found = {}
    for top, folders, files in os.walk(folder):
        for name in folders + files:
            with suppress(FileNotFoundError):
                found[Path(top, name)] = os.lstat(Path(top, name))
    return found


def allocated_bytes(folder):
    return sum(it.st_blocks * 512 for it in statuses(folder).values())


def flip_byte(path, at):
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, at)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), at)


def start_reader(url, script, **settings):
    """Runs `script` in a new process, where `fs` and `path` stand for `millpond::url`."""
    prelude = "import fsspec, hashlib, os, random, sys, time\ninf = float('inf')\n"
    prelude += f"fs, path = fsspec.url_to_fs({f'millpond::{url}'!r}, millpond={settings!r})\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(script)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def finish(process):
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0
    return output.strip()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
