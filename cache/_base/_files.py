"""Local files: telling whether one has changed, and replacing one whole."""

import ctypes
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, NamedTuple

_access = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_int)(
    ("access", ctypes.PyDLL(None))
)


def is_readable(path: str) -> bool:
    """`os.access`, but keeping the GIL: beside a thread that computes, regaining it takes 5 ms."""
    return _access(os.fsencode(path), os.R_OK) == 0


class FileVersion(NamedTuple):
    """Differs once a file has been replaced or written to, even if its mtime was set back."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, file: str | int) -> "FileVersion":
        """Of a path or a descriptor."""
        status = os.stat(file)
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    @classmethod
    def at(cls, path: str) -> "FileVersion | None":
        """None if there is no such file."""
        try:
            return cls.of(path)
        except OSError:
            return None

    @property
    def lasting(self) -> str:
        """For users' files, which a chmod or a new link must not change. Saved states hold it."""
        return f"{self.inode:x}-{self.mtime_ns:x}-{self.size:x}"


def inode_of(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the path's place by rename, so that a failure leaves the old one whole.

    Links and permissions stay, and missing folders are made.
    """
    if os.path.exists(path) and not os.path.isfile(path):  # a folder raises; a pipe is written
        with open(path, "wb") as file:
            yield file
        return
    folder = os.path.dirname(target := os.path.realpath(path))
    os.makedirs(folder, exist_ok=True)
    draft = os.path.join(folder, f".millpond-{os.urandom(8).hex()}")
    try:
        with open(draft, "xb") as file:
            yield file
        with suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise
