"""What the rest of the package knows about a dataset format."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ....fs._access import Store
from ....fs._objects import Blob
from .._shards import Shard
from ._packing import Packing

LEAD_BYTES = 2**16  # of a file's unpacked start, by which its format is told


class ShardOptions(NamedTuple):
    """What `open_dataset` was asked for and has found out, as it applies to one file."""

    name: str = ""  # the file's name in the dataset
    packing: Packing | None = None
    columns: list[str] | None = None
    dtype: np.dtype | None = None
    window: int | None = None
    stride: int | None = None
    example: bytes = b""  # the lead of one of the dataset's files, if the format wants it
    companion: Blob | None = None
    as_released: bool = False  # samples are numbered as release 0.1.0 numbered them


class DatasetFormat(NamedTuple):
    """A format's names, how to tell it, the options that it takes, and how to open a file of it."""

    name: str  # as `format=` takes it, and as its shards' layouts begin
    suffixes: tuple[str, ...]  # with no dot
    open_shard: Callable[[Store, Blob, ShardOptions], Shard]
    recognizes: Callable[[bytes], bool] | None = None  # given a lead; it must be sure
    load_libraries: Callable[[], object] | None = None  # called before any background thread runs
    companion_suffix: str | None = None  # of a second file that lies beside each shard
    takes_packing: bool = False
    takes_dtype: bool = False
    guesses_types: bool = False  # of fields that are stored as text, unless dtype is str
    takes_window: bool = False
    needs: tuple[str, ...] = ()  # of "dtype" and "window"
    wants_example: bool = False
    selects_columns: bool = False  # its shards read only `columns`; otherwise fields are dropped
    is_everyday: bool = False  # a file of it may as well be one sample, or a note beside the data
