"""Mounts a folder, and answers the kernel from as many threads as are kept waiting."""

import errno
import logging
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ....cache._settings import CacheConfig
from ..._objects import locate
from ..._stores.transport import ObjectChangedError
from .._tree import Tree
from ._fusermount import find_helper, mounted, prepare_folder, widen_read_ahead
from ._messages import MAX_READ_BYTES, MAX_REQUEST_BYTES, REPLY, REQUEST, Op
from ._operations import Operations

_MAX_THREADS = 256
_STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_ERRNOS = {
    FileNotFoundError: errno.ENOENT,
    NotADirectoryError: errno.ENOTDIR,
    PermissionError: errno.EACCES,
    ObjectChangedError: errno.ESTALE,
}

_log = logging.getLogger("millpond.mount")


def mount(url: str, folder: Path, *, config: CacheConfig, allow_other: bool = False) -> None:
    """Until the folder is unmounted, or a signal asks for that. Only for a program's last act."""
    helper, folder = find_helper(), Path(os.path.realpath(folder))
    tree = Tree(*locate(url, config, None))
    for needed in (config.cache_dir, *[Path(tree.root)] * tree.url.startswith("/")):
        needed = Path(os.path.realpath(needed))
        if needed.is_relative_to(folder) or folder.is_relative_to(needed):
            raise ValueError(f"{folder} overlaps {needed}, which the mount reads; mount elsewhere")
    # Kept below a block, so that the kernel's own read-ahead costs at most one block more.
    block_size = tree.catalog.config_for(tree.root).block_size or MAX_READ_BYTES
    ahead_bytes = min(MAX_READ_BYTES, block_size // 4)
    operations = Operations(tree, ahead_bytes=ahead_bytes)
    prepare_folder(helper, folder)
    # A pipe, since a signal's handler may not take the lock of an event.
    ended, ending = os.pipe()
    os.set_blocking(ending, False)
    signal.set_wakeup_fd(ending)  # whichever thread the signal reaches

    def end(*_: object) -> None:
        os.write(ending, b".")

    for number in _STOPPING_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as by nohup
            signal.signal(number, end)
    with mounted(helper, folder, name=tree.url, allow_other=allow_other) as device:
        widen_read_ahead(folder, ahead_bytes)
        _Session(device, operations, on_end=end).add_thread()
        _log.info("%s is mounted on %s", tree.url, folder)
        os.read(ended, 1)


class _Session:
    def __init__(self, device: int, operations: Operations, *, on_end: Callable[[], None]) -> None:
        self._device, self._table, self._on_end = device, operations.table, on_end
        self._lock = threading.Lock()  # guards the counts
        self._threads = self._busy = 0

    def add_thread(self) -> None:
        self._threads += 1
        threading.Thread(target=self._work, name="millpond-mount", daemon=True).start()

    def _work(self) -> None:
        try:
            while request := self._next_request():
                with self._lock:
                    self._busy += 1
                    if self._busy == self._threads < _MAX_THREADS:
                        self.add_thread()
                self._answer(request)
                with self._lock:
                    self._busy -= 1
        finally:
            self._on_end()

    def _next_request(self) -> bytes | None:
        while True:
            try:
                return os.read(self._device, MAX_REQUEST_BYTES)
            except OSError as error:
                if error.errno in (errno.ENODEV, errno.ECONNABORTED):  # unmounted
                    return None
                if error.errno != errno.ENOENT:  # which is a request that was withdrawn
                    raise

    def _answer(self, request: bytes) -> None:
        _, operation, serial, node = REQUEST.unpack_from(request)
        body, code = b"", errno.ENOSYS
        if handle := self._table.get(operation):
            try:
                body, code = handle(node, request[REQUEST.size :]), 0
            except Exception as error:
                code = _errno_for(error, operation)
        if body is not None:
            with suppress(FileNotFoundError):  # nobody waits for it any more
                os.writev(self._device, [REPLY.pack(REPLY.size + len(body), -code, serial), body])


def _errno_for(error: Exception, operation: int) -> int:
    """A program sees only the number, so the cause goes to the log."""
    if not isinstance(error, OSError):
        _log.error("internal error: %r", error, exc_info=error)
        return errno.EIO
    if error.errno == errno.ESTALE:
        return errno.ESTALE
    code = next((code for kind, code in _ERRNOS.items() if isinstance(error, kind)), errno.EIO)
    if operation == Op.READ or code not in (errno.ENOENT, errno.ENOTDIR):
        _log.warning("%s", error)
    return code
