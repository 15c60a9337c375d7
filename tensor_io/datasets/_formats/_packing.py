"""Compression of whole files: telling it, and undoing it a bounded piece at a time."""

import functools
import importlib
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ....fs._objects import Blob
from ..._validation import DamageError

_PIECE_BYTES = 2**22  # of output
_MIN_STEP_BYTES = 2**16  # of input; an error takes the output of its step with it


class _Gzip:
    """zlib's decompressor, with the interface that the other codecs share."""

    def __init__(self, inner: Any = None) -> None:
        self._inner = inner or zlib.decompressobj(16 + zlib.MAX_WBITS)
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, limit: int) -> bytes:
        inner = self._inner
        piece = inner.decompress(data or inner.unconsumed_tail, limit)
        self.needs_input, self.eof = len(piece) < limit, inner.eof
        self.unused_data = inner.unused_data
        return piece

    def copy(self) -> "_Gzip":
        return _Gzip(self._inner.copy())


Library = tuple[Callable[[], Any], type[Exception]]  # makes a decompressor, and what that raises


def _zstd() -> Library:
    zstd = importlib.import_module(
        "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    )
    options = {zstd.DecompressionParameter.window_log_max: 31}  # as `zstd --long=31` writes
    return functools.partial(zstd.ZstdDecompressor, options=options), zstd.ZstdError


def _bzip2() -> Library:
    import bz2

    return bz2.BZ2Decompressor, OSError


def _xz() -> Library:
    import lzma

    return lzma.LZMADecompressor, lzma.LZMAError


class Packing(NamedTuple):
    """One kind of compression."""

    name: str
    suffixes: tuple[str, ...]  # with no dot; the first is part of a shard's layout
    magic: bytes  # a regular expression
    load_library: Callable[[], Library] | None  # None if it cannot be read
    max_step_bytes: int = 2**20  # each step waits for the GIL, so large ones are quicker


def _gzip() -> Library:
    return _Gzip, zlib.error


GZIP = Packing("gzip", ("gz", "gzip"), rb"\x1f\x8b\x08", _gzip, _MIN_STEP_BYTES)
PACKINGS = (
    GZIP,
    Packing("zstd", ("zst", "zstd"), rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _zstd),
    Packing("bzip2", ("bz2",), rb"BZh[1-9](1AY&SY|\x17rE8P)", _bzip2),
    Packing("xz", ("xz",), rb"\xfd7zXZ\0", _xz),
    Packing("lz4", ("lz4",), rb"\x04\x22\x4d\x18", None),
    Packing("Brotli", ("br",), rb"(?!)", None),
    Packing("Snappy", ("snappy",), rb"\xff\x06\0\0sNaPpY", None),
)


def packing_of(lead: bytes) -> Packing | None:
    return next((each for each in PACKINGS if re.match(each.magic, lead)), None)


class Unpacker:
    """Undoes a file's compression, given its bytes in order. A file may have many members."""

    def __init__(self, packing: Packing) -> None:
        assert packing.load_library
        self._packing = packing
        self._new, self._error = packing.load_library()
        self._member: Any = None  # its decompressor
        self._step_bytes = _MIN_STEP_BYTES
        self.used_bytes = 0  # of those last fed

    @property
    def is_mid_member(self) -> bool:
        return self._member is not None

    def feed(self, packed: bytes) -> Iterator[bytes]:
        """Everything that these bytes complete. Raises DamageError."""
        start = 0
        while step := packed[start : start + self._step_bytes]:
            self.used_bytes = start = start + len(step)
            self._step_bytes = min(2 * self._step_bytes, self._packing.max_step_bytes)
            # Zeros between members are padding.
            while step := step if self._member else step.lstrip(b"\0"):
                self._member = member = self._member or self._new()
                yield self._decompress(step)
                while not (member.eof or member.needs_input):
                    yield self._decompress(b"")
                step = member.unused_data
                if member.eof:  # each member's end copies the rest of its step
                    self._member, self._step_bytes = None, _MIN_STEP_BYTES
                    if len(step) > _MIN_STEP_BYTES:
                        start, step = start - len(step), b""

    def _decompress(self, step: bytes) -> bytes:
        try:
            return self._member.decompress(step, _PIECE_BYTES)
        except self._error as cause:
            raise DamageError(f"the {self._packing.name} stream is damaged ({cause})") from cause

    def copy(self) -> "Unpacker | None":
        """None where the codec's state cannot be copied."""
        if self._member is not None and not hasattr(self._member, "copy"):
            return None
        twin = Unpacker(self._packing)
        twin._member = self._member and self._member.copy()
        return twin


def read_start(blob: Blob, packing: Packing | None, length: int) -> bytes:
    """The first bytes of what a file holds: fewer where it ends, or where its packing is broken."""
    if packing is None:
        return blob.read(0, length)
    found, unpacker = bytearray(), Unpacker(packing)
    try:
        for start in range(0, blob.size, _MIN_STEP_BYTES):
            for piece in unpacker.feed(blob.read(start, start + _MIN_STEP_BYTES)):
                found += piece
                if len(found) >= length:
                    return bytes(found[:length])
    except DamageError:
        pass  # reading the shard reports it
    return bytes(found)
