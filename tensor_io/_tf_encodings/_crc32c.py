"""The masked CRC-32C that TensorFlow's and LevelDB's files store."""

from collections.abc import Callable
from functools import cache

from ...cache._base import import_extra

_CHUNK_BYTES = 2**18  # the library takes only `bytes`, and copies this small stay in the CPU cache


@cache
def _extend() -> Callable[[int, bytes], int]:
    purpose = "Reading TensorFlow's formats"
    return import_extra("google_crc32c", extra="tensorflow", purpose=purpose).extend


def masked_crc32c(data: bytes | memoryview) -> int:
    extend, crc = _extend(), 0
    for start in range(0, len(data), _CHUNK_BYTES):
        crc = extend(crc, bytes(data[start : start + _CHUNK_BYTES]))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
