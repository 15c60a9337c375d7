"""The answer to each of the kernel's requests."""

import errno
import itertools
import mmap
import threading
from collections.abc import Callable

from ..._fsspec import CachedFile, filesystem_over
from .._tree import Tree
from . import _messages as messages
from ._messages import FOREVER_SECONDS, FORGOTTEN, MAX_NAME_BYTES, MAX_READ_BYTES, NUMBER, READ, Op
from ._nodes import Nodes
from ._open_files import OpenFile

# A file's name is looked up at each use, and never changes its attributes. A folder's name may be
# trusted on the way to a file, since that file's own lookup decides.
_FILE_TRUST = {"name_seconds": 0, "seconds": FOREVER_SECONDS}
_FOLDER_TRUST = {"name_seconds": 60, "seconds": 0}

Answer = bytes | memoryview | None  # None for a request that takes no reply


class Operations:
    def __init__(self, tree: Tree, *, ahead_bytes: int) -> None:
        self._nodes, self._fs = Nodes(tree), filesystem_over(tree.catalog)
        self._handles = itertools.count(1)
        self._files: dict[int, OpenFile] = {}
        self._folders: dict[int, list[bytes]] = {}
        self._scratch = threading.local()
        self.table: dict[int, Callable[[int, bytes], Answer]] = {
            Op.INIT: lambda _, body: messages.init_reply(body, ahead_bytes=ahead_bytes),
            Op.DESTROY: lambda *_: b"",
            Op.STATFS: lambda *_: messages.volume_reply(),
            Op.LOOKUP: self._look_up,
            Op.FORGET: lambda node, body: self._nodes.forget(node, *NUMBER.unpack_from(body)),
            Op.BATCH_FORGET: self._forget_many,
            Op.GETATTR: self._attributes,
            Op.OPEN: self._open,
            Op.READ: self._read,
            Op.RELEASE: self._release,
            Op.OPENDIR: self._open_folder,
            Op.READDIR: self._read_folder,
            Op.RELEASEDIR: self._release_folder,
        }

    def _look_up(self, folder: int, body: bytes) -> bytes:
        try:
            name = body[:-1].decode()
        except UnicodeError:
            raise FileNotFoundError from None
        attributes = self._nodes.look_up(self._nodes[folder], name).attributes
        trust = _FILE_TRUST if attributes.is_file else _FOLDER_TRUST
        return messages.entry_reply(attributes, **trust)

    def _forget_many(self, _: int, body: bytes) -> None:
        for node, lookups in FORGOTTEN.iter_unpack(body[8:]):
            self._nodes.forget(node, lookups)

    def _attributes(self, number: int, _: bytes) -> bytes:
        node = self._nodes[number]
        if node.attributes.is_file:
            return messages.attributes_reply(node.attributes, seconds=FOREVER_SECONDS)
        if not self._nodes.is_current(node):
            raise OSError(errno.ESTALE, "")  # the kernel then looks the name up again
        return messages.attributes_reply(node.attributes, seconds=0)

    def _open(self, number: int, _: bytes) -> bytes:
        node = self._nodes[number]

        def opener() -> CachedFile:
            return CachedFile(self._fs, node.found.path, self._nodes.open(node), str)

        self._files[handle := next(self._handles)] = OpenFile(opener)
        return messages.open_reply(handle, keep_pages=True)

    def _read(self, _: int, body: bytes) -> memoryview:
        handle, start, size = READ.unpack_from(body)
        if (buffer := getattr(self._scratch, "buffer", None)) is None:
            buffer = self._scratch.buffer = memoryview(mmap.mmap(-1, MAX_READ_BYTES))
        return buffer[: self._files[handle].read_into(start, buffer[:size])]

    def _release(self, _: int, body: bytes) -> bytes:
        self._files.pop(*NUMBER.unpack_from(body)).close()
        return b""

    def _open_folder(self, number: int, _: bytes) -> bytes:
        node = self._nodes[number]
        children = {".": False, "..": False} | self._nodes.children(node)
        if len(children) == 2 and not self._nodes.is_current(node):
            raise OSError(errno.ESTALE, "")
        named = [
            (name.encode(errors="surrogateescape"), is_file) for name, is_file in children.items()
        ]
        named = [it for it in named if len(it[0]) <= MAX_NAME_BYTES]
        self._folders[handle := next(self._handles)] = [
            messages.listed(name, is_file=is_file, following=at)
            for at, (name, is_file) in enumerate(named, 1)
        ]
        return messages.open_reply(handle, keep_pages=False)

    def _read_folder(self, _: int, body: bytes) -> bytes:
        handle, start, size = READ.unpack_from(body)
        # The kernel drops a name that is cut short, and asks for it again.
        return b"".join(self._folders[handle][start : start + size // 32])[:size]

    def _release_folder(self, _: int, body: bytes) -> bytes:
        self._folders.pop(*NUMBER.unpack_from(body))
        return b""
