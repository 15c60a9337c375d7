"""The formats, and how a file's name tells which one it is in."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ....fs._access import Store
from ....fs._objects import Blob
from .._shards import Shard
from . import _jsonl, _parquet, _tar, _tfrecord
from ._files import FileShard
from ._gzip import GzipRecordShard
from ._records import RecordShard
from ._rows import RowShard

_FRAMINGS = {each.name: each for each in (_tar.FRAMING, _tfrecord.FRAMING, _jsonl.FRAMING)}
FORMATS = (*_FRAMINGS, "parquet", "npy", "tokens", "files")
_SUFFIXES = {
    "tar": "webdataset",
    "tgz": "webdataset",
    "tfrecord": "tfrecord",
    "tfrecords": "tfrecord",
    "tfrec": "tfrecord",
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "parquet": "parquet",
    "pq": "parquet",
    "npy": "npy",
    "bin": "tokens",
}
_SUFFIX = re.compile(r"\.(\w+?)(?:-\d+-of-\d+)?(\.gz|\.zst|\.zstd|\.bz2|\.xz|\.lz4)?$")

ShardMaker = Callable[[Store, Blob, str], Shard]  # the text is the file's name in the dataset


def format_named(name: str) -> str | None:
    """The format that a file's name suggests."""
    match = _SUFFIX.search(name.lower())
    return _SUFFIXES.get(match[1]) if match else None


def parse_format(format: str | None, *, dtype: object) -> tuple[str | None, bool]:
    """The format that the arguments ask for, if any, and whether they say that it is gzipped."""
    if format is None:
        return None if dtype is None else "tokens", False
    text = str(format).strip().lower().lstrip(".")
    name = text.removesuffix(".gz")
    name = _SUFFIXES.get(name, name)
    gzipped = text.endswith((".gz", "tgz"))
    if name not in (_FRAMINGS if gzipped else FORMATS):
        raise ValueError(
            f"format is {format!r}; use one of {', '.join(FORMATS)} (the first three take .gz)"
        )
    return name, gzipped


def shard_maker(
    format: str, *, gzipped: bool, columns: list[str] | None, dtype: Any, window: int | None
) -> ShardMaker:
    """Check the options against the format, and import now what its background threads need."""
    if format == "tokens" and (dtype is None or window is None):
        raise ValueError(
            'a flat token file needs dtype and window, as in dtype="uint16", window=1024'
        )
    if dtype is not None and format != "tokens":
        raise ValueError(f"dtype is for flat token files, and {format} data states its own types")
    if window is not None and format not in ("tokens", "npy"):
        raise ValueError(f"window is for flat token files and flat .npy arrays, not {format} data")
    token_type = None if dtype is None else np.dtype(dtype)
    if token_type is not None and token_type.kind not in "iuf":
        raise ValueError(f'dtype is {dtype!r}; set it to a number type, such as "uint16"')
    if format == "parquet":
        _parquet.load_libraries()
    if format == "tfrecord":
        _tfrecord.load_libraries()

    def make(store: Store, blob: Blob, name: str) -> Shard:
        if format == "files":
            return FileShard(store, blob, name=name)
        if format == "parquet":
            return _parquet.ParquetShard(store, blob, columns=columns)
        suffix = _SUFFIX.search(name.lower())
        packing = (
            ".gz" if gzipped or name.lower().endswith((".gz", ".tgz")) else suffix and suffix[2]
        )
        if packing == ".gz" and format in _FRAMINGS:
            return GzipRecordShard(store, blob, framing=_FRAMINGS[format])
        if packing:
            raise ValueError(f"{blob.url}: {format} data cannot be read from {packing}; unpack it")
        if format in _FRAMINGS:
            return RecordShard(store, blob, framing=_FRAMINGS[format])
        if format == "tokens" and format_named(name) == "npy":
            raise ValueError(f"{blob.url} states its own dtype; pass window alone")
        return RowShard(store, blob, dtype=token_type, window=window)

    return make
