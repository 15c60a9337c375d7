"""How large Parquet data will be once it is decoded, which its stored size does not bound."""

import re
from typing import Any

from ..._shards import FREE_EXPANSION_BYTES, expansion_limit, too_expanded
from ._parquet_files import BlobFile, open_parquet
from ._values import load_arrow

_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}  # the others take 8
_MAX_BATCH_BYTES = FREE_EXPANSION_BYTES // 2
_NUMBER = rb"([\x80-\xff]{0,4}[\x00-\x7f])"
# In Thrift: the page's kind, two sizes, perhaps a checksum, and then its number of entries.
_DICTIONARY_PAGE = re.compile(rb"\x15\x04\x15%s\x15%s(?:\x15%s\x3c|\x4c)\x15%s" % (4 * (_NUMBER,)))


def decoded_bytes(metadata: Any, group: int, leaves: list[int]) -> int:
    """What the footer tells. Strings that repeat take more."""
    total, columns = 0, metadata.row_group(group)
    for leaf in leaves:
        column = columns.column(leaf)
        width = _WIDTHS.get(kind := column.physical_type, 8)
        if kind == "FIXED_LEN_BYTE_ARRAY":
            width = metadata.schema.column(leaf).length
        total += max(0, column.total_uncompressed_size, column.num_values * width)
    return total


def safe_batch_rows(
    file: BlobFile, metadata: Any, group: int, leaves: list[int], *, at_most: int
) -> int:
    """How many rows can be decoded at once, even if each repeats its column's longest string."""
    columns, row_bytes = metadata.row_group(group), 0
    for leaf in leaves:
        column = columns.column(leaf)
        if column.physical_type == "BYTE_ARRAY":
            longest = _longest_repeat(file, metadata, group, leaf)
            row_bytes += longest * column.num_values // max(1, columns.num_rows)
    if row_bytes > expansion_limit(file.blob.size):
        raise too_expanded(f"a row of {file.blob.url}", "write it without dictionaries")
    return max(1, min(at_most, _MAX_BATCH_BYTES // max(1, row_bytes)))


def _longest_repeat(file: BlobFile, metadata: Any, group: int, leaf: int) -> int:
    """The longest string that the column may store once and give often, or 0 if it is harmless."""
    column = metadata.row_group(group).column(leaf)
    count, size = column.num_values, column.total_uncompressed_size
    if count * size <= _MAX_BATCH_BYTES:
        return 0
    if "DELTA_BYTE_ARRAY" in column.encodings:  # a string may share any length with the one before
        return min(size, 2**20)
    file.seek(column.dictionary_page_offset or column.data_page_offset)
    if not (page := _DICTIONARY_PAGE.match(file.read(32))):
        return 0
    if (count - _number(page[4])) * _number(page[1]) <= _MAX_BATCH_BYTES:
        return 0
    # Read as a dictionary, the first row brings every entry with it.
    source = open_parquet(file, metadata, dictionaries=[leaf])
    batches = source.reader.iter_batches(1, [group], [leaf], use_threads=False)
    return max((_longest_entry(batch.column(0)) for batch in _first_of(batches)), default=0)


def _first_of(batches: Any) -> list[Any]:
    return [batch] if (batch := next(batches, None)) is not None else []


def _longest_entry(array: Any) -> int:
    arrow = load_arrow()
    while not arrow.types.is_dictionary(array.type):
        if arrow.types.is_struct(array.type) and array.type.num_fields:
            array = array.field(0)
        elif hasattr(array, "values") or hasattr(array, "storage"):
            array = array.values if hasattr(array, "values") else array.storage
        else:
            return 0
    return arrow.compute.max(arrow.compute.binary_length(array.dictionary)).as_py() or 0


def _number(octets: bytes) -> int:
    return sum((octet & 127) << 7 * at for at, octet in enumerate(octets)) >> 1
