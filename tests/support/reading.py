"""Shorthands for tests that read through the cache."""

import random
import subprocess
import sys
from pathlib import Path

import fsspec

BLOCK = 4096


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def cached(protocol, options=None, **settings):
    settings = {"block_size": BLOCK} | settings
    return fsspec.filesystem(
        "millpond", target_protocol=protocol, target_options=options, **settings
    )


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def in_new_process(code, *arguments, **options):
    """What the code prints."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
