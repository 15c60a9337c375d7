"""Compiled kernels, kept between runs. Any failure here only costs a compilation.

A file is object code followed by its 8-byte xxh3 checksum, seeded by the file's name.
"""

import os
from contextlib import suppress
from pathlib import Path

import xxhash
from platformdirs import user_cache_path

from .....cache._base import replacing

MAX_FILES = 2000  # of a few kB each


def _folder() -> Path:
    try:
        folder = user_cache_path("millpond-kernels") / "v1"
    except RuntimeError as cause:
        raise FileNotFoundError("there is no home folder to keep kernels in") from cause
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(f"others can write to {folder}, so its code is not to be run")
    return folder


def _checksum(name: str, code: bytes) -> bytes:
    return xxhash.xxh3_64_digest(code, seed=xxhash.xxh3_64_intdigest(name.encode()))


def recall(name: str) -> bytes | None:
    with suppress(OSError):
        stored = (_folder() / f"{name}.kernel").read_bytes()
        if stored[-8:] == _checksum(name, stored[:-8]):
            return stored[:-8]
    return None


def remember(name: str, code: bytes) -> None:
    with suppress(OSError):
        folder = _folder()
        with replacing(folder / f"{name}.kernel") as file:
            file.write(code + _checksum(name, code))
        files = list(os.scandir(folder))  # with the drafts of any process that was killed
        if len(files) > MAX_FILES:
            for entry in sorted(files, key=lambda entry: entry.stat().st_atime)[: MAX_FILES // 2]:
                os.unlink(entry)
