"""What the rest of the package knows about a dataset format."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ....fs._access import Store
from ....fs._objects import Blob
from .._shards import Shard


class ShardOptions(NamedTuple):
    """What `open_dataset` was asked for, as it applies to one file."""

    name: str  # the file's name in the dataset
    gzipped: bool
    columns: list[str] | None
    dtype: np.dtype | None
    window: int | None


class DatasetFormat(NamedTuple):
    """A format's names, the options that it takes, and how to open one of its files.

    A file's name tells its format, so that opening a dataset reads none of its files.
    """

    name: str  # as `format=` takes it
    suffixes: tuple[str, ...]  # with no dot
    open_shard: Callable[[Store, Blob, ShardOptions], Shard]
    load_libraries: Callable[[], object] | None = None  # called before any background thread runs
    takes_gzip: bool = False
    takes_dtype: bool = False  # its files do not state their types, so it needs dtype and window
    takes_window: bool = False
    selects_columns: bool = False  # its shards read only `columns`; otherwise fields are dropped
    ignores_packing: bool = False  # it opens a file named *.gz or *.zst like any other
