"""LevelDB's sorted table, in which a tensor bundle keeps its index."""

from collections.abc import Iterator

from ...._tf_encodings import masked_crc32c
from ...._validation import DamageError, TruncationError
from ..._layout import MAX_HEADER_BYTES

_FOOTER_BYTES = 48
_TRAILER_BYTES = 5
_MAX_KEY_BYTES = 2**12
_SNAPPY = 1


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


def _unsnappy(data: bytes) -> bytes:
    """Snappy's raw format: the size, then literals and copies of earlier output."""
    (size, position), out = read_varint(data, 0), bytearray()
    if size > MAX_HEADER_BYTES:
        raise DamageError(f"a block claims {size:,} bytes, over {MAX_HEADER_BYTES:,}")
    while position < len(data) and len(out) < size:
        count, kind = divmod(data[position], 4)
        width = (max(0, count - 59), 1, 2, 4)[kind]
        number = int.from_bytes(data[position + 1 : position + 1 + width], "little")
        position += 1 + width
        if kind == 0:
            length = 1 + (number if width else count)
            out += data[position : position + length]
            position += length
            continue
        length, back = (
            (4 + count % 8, count // 8 * 256 + number) if kind == 1 else (1 + count, number)
        )
        if not 0 < back <= len(out):
            raise DamageError("a compressed block copies from before its start")
        first = len(out) - back
        out += (out[first : first + length] * -(-length // back))[:length]
    if (position, len(out)) != (len(data), size):
        raise DamageError("a compressed block is not the size that it claims")
    return bytes(out)


def _block_items(data: bytes, start: int, stop: int) -> Iterator[tuple[bytes, bytes]]:
    if stop + _TRAILER_BYTES > len(data):
        raise TruncationError(f"a block ends at byte {stop:,} of {len(data):,}")
    stored_crc = int.from_bytes(data[stop + 1 : stop + _TRAILER_BYTES], "little")
    if masked_crc32c(data[start : stop + 1]) != stored_crc:
        raise DamageError(f"the block at byte {start:,} fails its checksum")
    if data[stop] not in (0, _SNAPPY):
        raise DamageError(f"a block is compressed by the unknown method {data[stop]}")
    block = _unsnappy(data[start:stop]) if data[stop] else data[start:stop]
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
