"""LevelDB's sorted table, in which a tensor bundle keeps its index."""

from collections.abc import Iterator

from ...._tf_encodings import masked_crc32c
from ...._validation import DamageError, TruncationError

_FOOTER_BYTES = 48
_TRAILER_BYTES = 5
_MAX_KEY_BYTES = 2**12


def read_varint(data: bytes, position: int) -> tuple[int, int]:
    """The number, and the position after it."""
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise DamageError("a number has no end")


def read_table(data: bytes) -> dict[bytes, bytes]:
    footer = data[-_FOOTER_BYTES:]
    _, _, position = _read_handle(footer, 0)  # the metaindex, which bundles leave empty
    index_start, index_stop, _ = _read_handle(footer, position)
    table, covered = {}, 0
    for _, handle in _block_items(data, index_start, index_stop):
        start, stop, _ = _read_handle(handle, 0)
        if start < covered:
            raise DamageError("its blocks overlap")
        table.update(_block_items(data, start, stop))
        covered = stop
    return table


def _read_handle(data: bytes, position: int) -> tuple[int, int, int]:
    start, position = read_varint(data, position)
    size, position = read_varint(data, position)
    return start, start + size, position


def _block_items(data: bytes, start: int, stop: int) -> Iterator[tuple[bytes, bytes]]:
    if stop + _TRAILER_BYTES > len(data):
        raise TruncationError(f"a block ends at byte {stop:,} of {len(data):,}")
    stored_crc = int.from_bytes(data[stop + 1 : stop + _TRAILER_BYTES], "little")
    if masked_crc32c(data[start : stop + 1]) != stored_crc:
        raise DamageError(f"the block at byte {start:,} fails its checksum")
    if data[stop]:
        raise DamageError("a block is compressed, which TensorFlow's bundle writer never does")
    block = data[start:stop]
    items_stop = len(block) - 4 * (1 + int.from_bytes(block[-4:], "little"))
    if items_stop < 0:
        raise DamageError("a block has more restart points than bytes")
    position, key = 0, b""
    while position < items_stop:
        shared, position = read_varint(block, position)
        fresh, position = read_varint(block, position)
        value_size, position = read_varint(block, position)
        value_start = position + fresh
        if shared > len(key) or shared + fresh > _MAX_KEY_BYTES:
            raise DamageError(f"a key is damaged, or longer than {_MAX_KEY_BYTES:,} bytes")
        key = key[:shared] + block[position:value_start]
        position = value_start + value_size
        if position > items_stop:
            raise DamageError("an item runs past the end of its block")
        yield key, block[value_start:position]
