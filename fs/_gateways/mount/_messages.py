"""The messages of the kernel's FUSE protocol that a read-only filesystem needs: see fuse(4).

Python's bindings that install without a compiler give each path one inode. Two versions of a file
would then share the kernel's cached pages, and blend.
"""

import os
import stat
from enum import IntEnum
from struct import Struct
from typing import NamedTuple


class Op(IntEnum):
    LOOKUP = 1
    FORGET = 2
    GETATTR = 3
    OPEN = 14
    READ = 15
    STATFS = 17
    RELEASE = 18
    INIT = 26
    OPENDIR = 27
    READDIR = 28
    RELEASEDIR = 29
    DESTROY = 38
    BATCH_FORGET = 42


ROOT = 1
MAX_READ_BYTES = 2**20
MAX_REQUEST_BYTES = 2**14
MAX_NAME_BYTES = 1024
FOREVER_SECONDS = 2**30

REQUEST = Struct("=IIQQ16x")  # length, operation, serial number, node
REPLY = Struct("=IiQ")  # length, negated errno, serial number
NUMBER = Struct("=Q")  # the handle to release, or the count of lookups to forget
FORGOTTEN = Struct("=QQ")  # node, count
READ = Struct("=QQI")  # handle, offset, size

_INIT_REQUEST, _INIT_REPLY = Struct("=IIII"), Struct("=IIIIHHIIH34x")
_ATTRIBUTES, _ENTRY = Struct("=6Q12x6I4x"), Struct("=4Q8x")
_OPENED, _VOLUME, _LISTED = Struct("=QI4x"), Struct("=40xIII28x"), Struct("=QQII")
_VERSION = (7, 31)
_ASYNC_READ, _PARALLEL_DIROPS, _MAX_PAGES = 1, 1 << 18, 1 << 22
_KEEP_CACHE = 2
_MAX_BACKGROUND, _MAX_WRITE_BYTES, _UNKNOWN_NODE = 256, 4096, 2**32 - 1
_OWNER = (os.getuid(), os.getgid())


class Attributes(NamedTuple):
    node: int
    is_file: bool
    size: int
    modified: int  # seconds

    def pack(self) -> bytes:
        mode = stat.S_IFREG | 0o444 if self.is_file else stat.S_IFDIR | 0o555
        sizes, times = (self.size, -(-self.size // 512)), [self.modified] * 3
        return _ATTRIBUTES.pack(self.node, *sizes, *times, mode, 1, *_OWNER, 0, 2**16)


def init_reply(request: bytes, *, ahead_bytes: int) -> bytes:
    _, _, _, offered = _INIT_REQUEST.unpack_from(request)
    wanted = offered & (_ASYNC_READ | _PARALLEL_DIROPS | _MAX_PAGES)
    pages = MAX_READ_BYTES // os.sysconf("SC_PAGESIZE")
    limits = (_MAX_BACKGROUND, _MAX_BACKGROUND, _MAX_WRITE_BYTES)
    return _INIT_REPLY.pack(*_VERSION, ahead_bytes, wanted, *limits, 1, pages)


def entry_reply(attributes: Attributes, *, name_seconds: int, seconds: int) -> bytes:
    """The kernel trusts the name for `name_seconds`, and the attributes for `seconds`."""
    return _ENTRY.pack(attributes.node, 0, name_seconds, seconds) + attributes.pack()


def attributes_reply(attributes: Attributes, *, seconds: int) -> bytes:
    return NUMBER.pack(seconds) + bytes(8) + attributes.pack()


def open_reply(handle: int, *, keep_pages: bool) -> bytes:
    return _OPENED.pack(handle, _KEEP_CACHE * keep_pages)


def volume_reply() -> bytes:
    return _VOLUME.pack(4096, MAX_NAME_BYTES, 4096)


def listed(name: bytes, *, is_file: bool, following: int) -> bytes:
    """One name in a folder. `following` is the offset that the kernel asks for next."""
    kind = (stat.S_IFREG if is_file else stat.S_IFDIR) >> 12
    return _LISTED.pack(_UNKNOWN_NODE, following, len(name), kind) + name + bytes(-len(name) % 8)
