"""Handing a blob to pyarrow's Parquet reader, without letting a bad footer abort the process."""

import functools
import io
from typing import Any

from .....cache._base import import_extra
from .....fs._objects import Blob
from ...._validation import DamageError
from ._values import load_arrow

_BUFFER_BYTES = 2**18  # for each column, so that a large row group is never in memory whole


@functools.cache
def load_parquet() -> Any:
    load_arrow()
    return import_extra("pyarrow.parquet", extra="parquet", purpose="Reading Parquet")


class BlobFile(io.RawIOBase):
    """Remembers the store's failure, which pyarrow would make look like damage."""

    def __init__(self, blob: Blob) -> None:
        self.blob, self._position = blob, 0
        self.failure: BaseException | None = None

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = (0, self._position, self.blob.size)[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self.fetch(self._position, self._position + size)
        self._position += len(data)
        return data

    def fetch(self, start: int, stop: int) -> bytes:
        try:
            return self.blob.read(start, stop)
        except BaseException as error:
            self.failure = error
            raise


class _HollowFile(BlobFile):
    """Has the blob's size, and no pages."""

    def read(self, size: int = -1) -> bytes:
        return b""


def open_parquet(file: BlobFile, metadata: Any, *, dictionaries: list[int] | None = None) -> Any:
    return load_parquet().ParquetFile(
        file,
        metadata=metadata,
        read_dictionary=dictionaries,
        buffer_size=_BUFFER_BYTES,
        pre_buffer=False,
        page_checksum_verification=True,
    )


def read_metadata(footer: bytes, blob: Blob) -> Any:
    """Raises DamageError unless every column of every row group can be looked at."""
    arrow, parquet = load_arrow(), load_parquet()
    try:
        metadata = parquet.read_metadata(arrow.BufferReader(footer))
        # `RowGroupMetaData.column` lets C++ exceptions escape. A scan makes the same checks and
        # catches them, and over a file with no pages it does nothing else.
        hollow = parquet.ParquetFile(
            _HollowFile(blob), metadata=metadata, buffer_size=64, pre_buffer=False
        )
        hollow.scan_contents(batch_size=1)
        hollow.schema_arrow.names  # noqa: B018 - a name may not be UTF-8
    except (OSError, UnicodeDecodeError, arrow.ArrowException) as cause:
        raise DamageError(cause) from cause
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        if group.num_columns != metadata.num_columns:
            raise DamageError("a row group has other columns than the file")
        if not 0 <= group.num_rows <= (group.column(0).num_values if group.num_columns else 0):
            raise DamageError("a row group has more rows than values")
    return metadata
