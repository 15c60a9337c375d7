"""What the shared tier needs of its storage, and that storage as a mounted folder."""

import errno
import os
import stat
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol

_MAX_STAMP_BYTES = 64
_SPARE_VOLUME_BYTES = 256 * 2**20  # or a twentieth of a small volume


class Stored(NamedTuple):
    name: str
    size: int
    used_at: float  # or when it was written, where the storage cannot tell


class SharedStore(Protocol):
    """Names are paths with slashes. Any call may raise, or never return."""

    place: str  # for messages, so free of credentials

    def set_up(self, *, for_writing: bool) -> None:
        """Do the slow first steps that are this host's own, such as loading a client."""
        ...

    def get(self, name: str, limit: int) -> bytes | None:
        """At most `limit` bytes of it, or None if there is no such name."""
        ...

    def stamp(self, name: str) -> Hashable | None:
        """Something that changes with the contents of a small file. None if there is none."""
        ...

    def put(self, name: str, data: bytes) -> None:
        """Others see all of it or none."""
        ...

    def create(self, name: str, data: bytes) -> bool:
        """False if the name is taken. Of those who try together, one succeeds."""
        ...

    def delete(self, name: str) -> None: ...

    def list(self, folder: str) -> Iterator[Stored]: ...


class FolderStore:
    """Takes no locks, which network filesystems do badly. What it makes has the folder's mode."""

    def __init__(self, root: Path) -> None:
        self._root, self.place = root, str(root)

    def set_up(self, *, for_writing: bool) -> None:
        pass

    def get(self, name: str, limit: int) -> bytes | None:
        path = self._root / name
        with suppress(FileNotFoundError):
            return _read(path, limit)
        with suppress(FileNotFoundError):
            # An NFS client remembers that a name was missing, until the folder is opened again.
            os.close(os.open(path.parent, os.O_RDONLY))
            return _read(path, limit)
        return None

    def stamp(self, name: str) -> Hashable | None:
        return self.get(name, _MAX_STAMP_BYTES)  # NFS may answer a `stat` from memory

    def put(self, name: str, data: bytes) -> None:
        draft = f"{name}.draft{os.urandom(8).hex()}"
        self.create(draft, data)
        try:
            os.replace(self._root / draft, self._root / name)
        except OSError:
            self.delete(draft)
            raise

    def create(self, name: str, data: bytes) -> bool:
        mode = self._prepare(name, len(data)) & 0o666
        try:
            descriptor = os.open(self._root / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        except FileExistsError:
            return False
        try:
            with open(descriptor, "wb") as file:
                with suppress(OSError):  # against the umask, where the filesystem has modes
                    os.fchmod(descriptor, mode)
                file.write(data)
        except OSError:
            self.delete(name)
            raise
        return True

    def delete(self, name: str) -> None:
        (self._root / name).unlink(missing_ok=True)

    def list(self, folder: str) -> Iterator[Stored]:
        self._root.stat()  # a missing mount is an error, not an empty tier
        for path in (self._root / folder).glob("*/*"):
            with suppress(FileNotFoundError):
                status = path.lstat()
                yield Stored(
                    path.relative_to(self._root).as_posix(), status.st_size, status.st_mtime
                )

    def _prepare(self, name: str, size: int) -> int:
        """Make the name's folders, see that there is room, and give the mode to use."""
        if not self._root.is_dir():
            os.makedirs(self._root, 0o700, exist_ok=True)
        mode = stat.S_IMODE(self._root.stat().st_mode)
        if not (self._root / name).parent.is_dir():
            for folder in reversed(Path(name).parents[:-1]):
                with suppress(FileExistsError):
                    (self._root / folder).mkdir(mode)
                    with suppress(OSError):
                        (self._root / folder).chmod(mode)
        volume = os.statvfs(self._root)
        spare = min(_SPARE_VOLUME_BYTES, volume.f_blocks * volume.f_frsize // 20)
        if volume.f_blocks and volume.f_bavail * volume.f_frsize - size < spare:
            raise OSError(
                errno.ENOSPC, "the volume is nearly full; run `millpond cache prune --shared`"
            )
        return mode


def _read(path: Path, limit: int) -> bytes:
    with open(path, "rb") as file:
        data = file.read(limit)
        with suppress(OSError):  # for pruning; a host that may only read leaves no mark
            os.utime(file.fileno())
        return data
