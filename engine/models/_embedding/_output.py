"""The file of vectors, which appears whole or not at all."""

import io
import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from ....cache._base import import_extra
from ....cache._settings import ConfigLike
from ....fs._access import open_store_to_write
from ....tensor_io.checkpoints._saving import Destination
from ._parts import VECTOR_TYPE, Parts

PARTS_SUFFIX = ".unfinished"
_ROW_GROUP_BYTES = 32 * 2**20


class Output:
    def __init__(self, url: str, config: ConfigLike) -> None:
        # An answer that is out of date could lose a file, or repeat work.
        self._store, self._path = open_store_to_write(url, config=config, max_staleness=0)
        self._url, self._config, self.url = url, config, self._store.describe(self._path)
        self._folder, self._name = self._store.split(self._path)
        self._is_parquet = self._name.lower().endswith((".parquet", ".pq"))
        if not (self._is_parquet or self._name.lower().endswith(".npy")):
            raise ValueError(f"--output is {self.url}; name a .npy or a .parquet file")
        if self._store.fs.isdir(self._path):
            raise IsADirectoryError(f"--output is {self.url}, which is a folder; name a file")
        if self._is_parquet:
            _import("pyarrow.parquet")

    def exists(self) -> bool:
        return self._store.fs.exists(self._path)

    def parts(self, width: int) -> Parts:
        """They are read once, so they are kept out of the cache."""
        uncached: dict[str, Any] = {"max_staleness": 0, "disk_bytes": 0, "memory_bytes": 0}
        store, _ = open_store_to_write(self._url, config=self._config, **uncached)
        return Parts(store, store.join(self._folder, self._name + PARTS_SUFFIX), width)

    def write(self, parts: Parts, width: int) -> None:
        folder = Destination.of_folder(self._store, self._folder)
        with suppress(OSError, NotImplementedError):  # what a run that was killed here has left
            paths = self._store.fs.ls(self._folder or "/", detail=False)
            folder.clear_litter((self._store.split(it)[1] for it in paths), self._name.__eq__)
        if self._is_parquet:
            size = sum(map(len, _parquet(parts.vectors(), width)))  # an upload must know it first
            folder.put(self._name, _parquet(parts.vectors(), width), size=size)
            return
        header = io.BytesIO()
        fields = {"descr": VECTOR_TYPE.str, "fortran_order": False, "shape": (parts.records, width)}
        np.lib.format.write_array_header_1_0(header, fields)
        size = header.tell() + parts.records * width * VECTOR_TYPE.itemsize
        chunks = itertools.chain([header.getvalue()], (each.tobytes() for each in parts.vectors()))
        folder.put(self._name, chunks, size=size)


class _Sink(io.RawIOBase):
    """Holds what has been written until it is taken."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._pieces.append(bytes(data))
        return len(self._pieces[-1])

    def take(self) -> list[bytes]:
        pieces, self._pieces = self._pieces, []
        return pieces


def _parquet(arrays: Iterable[np.ndarray], width: int) -> Iterator[bytes]:
    arrow, sink = _import("pyarrow"), _Sink()
    schema = arrow.schema({"embedding": arrow.list_(arrow.float32(), width)})
    plain = {"compression": "none", "use_dictionary": False}  # neither shrinks such numbers
    with _import("pyarrow.parquet").ParquetWriter(
        sink, schema, write_page_checksum=True, **plain
    ) as writer:
        for rows in _regroup(arrays, max(_ROW_GROUP_BYTES // (VECTOR_TYPE.itemsize * width), 1)):
            column = arrow.FixedSizeListArray.from_arrays(rows.reshape(-1), width)
            writer.write_table(arrow.table([column], schema=schema))
            yield from sink.take()
    yield from sink.take()


def _regroup(arrays: Iterable[np.ndarray], count: int) -> Iterator[np.ndarray]:
    """`count` rows at a time, so that the file is the same however the run was cut up."""
    waiting: list[np.ndarray] = []
    for array in arrays:
        waiting.append(array)
        while sum(map(len, waiting)) >= count:
            joined = np.concatenate(waiting)
            yield joined[:count]
            waiting = [joined[count:]]
    if any(map(len, waiting)):
        yield np.concatenate(waiting)


def _import(module: str) -> Any:
    return import_extra(module, extra="parquet", purpose="Writing Parquet")
