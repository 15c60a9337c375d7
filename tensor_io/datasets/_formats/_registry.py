"""The list of formats, and how a file's name and the caller's options choose one."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ....fs._access import Store
from ....fs._objects import Blob
from .._shards import Shard
from ._files import FILES
from ._format import DatasetFormat, ShardOptions
from ._jsonl import JSONL
from ._parquet import PARQUET
from ._rows import NPY, TOKENS
from ._tar import WEBDATASET
from ._tfrecord import TFRECORD

FORMATS = (WEBDATASET, TFRECORD, JSONL, PARQUET, NPY, TOKENS, FILES)

_BY_SUFFIX = {suffix: each for each in FORMATS for suffix in each.suffixes}
_SUFFIX = re.compile(r"\.(\w+?)(?:-\d+-of-\d+)?(\.gz|\.zst|\.zstd|\.bz2|\.xz|\.lz4)?$")

ShardMaker = Callable[[Store, Blob, str], Shard]  # the text is the file's name in the dataset


def format_named(name: str) -> DatasetFormat | None:
    """The format that a file's name suggests."""
    match = _SUFFIX.search(name.lower())
    return _BY_SUFFIX.get(match[1]) if match else None


def parse_format(format: str | None, *, dtype: object) -> tuple[DatasetFormat | None, bool]:
    """The format that the arguments ask for, if any, and whether they say that it is gzipped."""
    if format is None:
        return None if dtype is None else TOKENS, False
    text = str(format).strip().lower().lstrip(".")
    name, gzipped = text.removesuffix(".gz"), text.endswith((".gz", "tgz"))
    for each in FORMATS:
        if name in (each.name, *each.suffixes) and (each.takes_gzip or not gzipped):
            return each, gzipped
    names = ", ".join(each.name for each in FORMATS)
    packed = ", ".join(each.name for each in FORMATS if each.takes_gzip)
    raise ValueError(f"format is {format!r}; use one of {names} ({packed} take .gz)")


def shard_maker(
    format: DatasetFormat,
    *,
    gzipped: bool,
    columns: list[str] | None,
    dtype: Any,
    window: int | None,
) -> ShardMaker:
    """Check the options against the format, and import now what its background threads need."""
    if format.takes_dtype and (dtype is None or window is None):
        raise ValueError(
            'a flat token file needs dtype and window, as in dtype="uint16", window=1024'
        )
    if dtype is not None and not format.takes_dtype:
        raise ValueError(
            f"dtype is for flat token files, and {format.name} data states its own types"
        )
    if window is not None and not format.takes_window:
        raise ValueError(
            f"window is for flat token files and flat .npy arrays, not {format.name} data"
        )
    token_type = None if dtype is None else np.dtype(dtype)
    if token_type is not None and token_type.kind not in "iuf":
        raise ValueError(f'dtype is {dtype!r}; set it to a number type, such as "uint16"')
    if format.load_libraries:
        format.load_libraries()

    def make(store: Store, blob: Blob, name: str) -> Shard:
        packing = None if format.ignores_packing else ".gz" if gzipped else _packing_of(name)
        if packing and not (packing == ".gz" and format.takes_gzip):
            raise ValueError(
                f"{blob.url}: {format.name} data cannot be read from {packing}; unpack it"
            )
        if format.takes_dtype and format_named(name) is NPY:
            raise ValueError(f"{blob.url} states its own dtype; pass window alone")
        options = ShardOptions(name, bool(packing), columns, token_type, window)
        return format.open_shard(store, blob, options)

    return make


def _packing_of(name: str) -> str | None:
    if name.lower().endswith((".gz", ".tgz")):
        return ".gz"
    return match[2] if (match := _SUFFIX.search(name.lower())) else None
