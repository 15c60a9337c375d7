"""The compression and the checksum that TensorStore's formats share."""

import importlib
import sys
import zlib

from .....cache._base import import_extra
from ...._validation import DamageError

MAX_RATIO = 2**15  # the most that Zstandard achieves
COMPRESSIONS = ("zstd", "gzip", "zlib")


def decompress(method: str, data: bytes | memoryview, limit: int) -> bytes:
    zstd = importlib.import_module(
        "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    )
    either_header = 32 + zlib.MAX_WBITS
    stream = zstd.ZstdDecompressor() if method == "zstd" else zlib.decompressobj(either_header)
    try:
        result = stream.decompress(data, limit + 1)
    except (zstd.ZstdError, zlib.error) as cause:
        raise DamageError(f"it does not decompress ({cause})") from cause
    if len(result) > limit or not stream.eof or stream.unused_data:
        raise DamageError(f"its compressed data is cut short, or holds over {limit:,} bytes")
    return result


def without_checksum(data: bytes) -> bytes:
    """The data before its last four bytes, which are its CRC-32C."""
    library = import_extra("google_crc32c", extra="orbax", purpose="Reading an Orbax checkpoint")
    if len(data) < 4 or library.value(data[:-4]) != int.from_bytes(data[-4:], "little"):
        raise DamageError("an index fails its checksum")
    return data[:-4]
