"""HDF5, and Keras's archives of it. h5py says where each dataset lies, and most are then mapped."""

import io
import traceback
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from ....cache._base import import_extra
from ..._validation import DamageError, TruncationError, load_json
from .._layout import (
    MAX_HEADER_BYTES,
    Access,
    Box,
    ByteSource,
    Contents,
    InMemory,
    Placeholder,
    Span,
    Strided,
    TensorEntry,
    TensorSpec,
    box_shape,
    dtype_named,
    parsing,
    plain_spec,
    warn_left_out,
)
from ._zip import read_whole

_MAX_RATIO = 2**15  # of a dataset's size to its storage: more than any filter achieves
_MAX_LINKS = 2**20
_UNREAD = (
    "they are kept in other files, which millpond does not follow, or are not plain numbers; "
    "read them with h5py"
)


def _h5py() -> Any:
    return import_extra("h5py", extra="hdf5", purpose="Reading an HDF5 or Keras file")


def read_contents(source: ByteSource, values: Mapping[str, Any] = {}) -> Contents:
    with _opened(source) as file:
        walk = _Walk(source, file)
        values = {key: _plain(file.attrs[key]) for key in file.attrs} | walk.unread | dict(values)
    warn_left_out(source.url, list(walk.unread), _UNREAD)
    return Contents(walk.entries, partial(_with_texts, source, values, walk.texts))


def read_keras(url: str, members: Mapping[str, ByteSource]) -> Contents:
    with parsing(url, "Keras archive"):
        names = [name for name in ("config", "metadata") if f"{name}.json" in members]
        values = {name: load_json(read_whole(members[f"{name}.json"])) for name in names}
    weights = members["model.weights.h5"]
    if weights.block_size >= weights.size:  # as when it is deflated, and each read would start over
        weights = InMemory(weights.read(0, weights.size), weights)
    return read_contents(weights, values)


class _File(io.RawIOBase):
    """Keeps the store's errors, which the library would report as damage."""

    def __init__(self, source: ByteSource) -> None:
        self._source, self._position = source, 0
        self.failure: BaseException | None = None

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._position = max(0, offset + (0, self._position, self._source.size)[whence])
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        start = min(self._position, self._source.size)
        try:
            data = self._source.read(start, start + len(buffer))
        except BaseException as failure:
            self.failure = failure
            raise
        memoryview(buffer)[: len(data)] = data
        self._position += len(data)
        return len(data)


@contextmanager
def _opened(source: ByteSource) -> Iterator[Any]:
    h5py, file = _h5py(), _File(source)
    with parsing(source.url, "HDF5 file"):
        try:
            with h5py.File(file, "r") as opened:
                yield opened
        except (KeyError, OSError, OverflowError, RuntimeError, TypeError, ValueError) as cause:
            if file.failure:
                raise file.failure from None
            if not _comes_from_h5py(cause):
                raise
            kind = TruncationError if "truncated" in str(cause) else DamageError
            raise kind(str(cause)) from cause


def _comes_from_h5py(error: BaseException) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(frame.f_globals.get("__name__", "").startswith("h5py") for frame in frames)


class _Walk:
    """Follows only hard links, since any other kind could lead to another file."""

    def __init__(self, source: ByteSource, file: Any) -> None:
        self._source, h5py = source, _h5py()
        self.entries: dict[str, TensorEntry] = {}
        self.texts: list[str] = []
        self._text_bytes = 0
        self.unread: dict[str, Placeholder] = {}
        aliases: dict[str, str] = {}
        waiting, places, count = deque([("", file)]), {file["/"].id: ""}, 0
        while waiting:
            prefix, group = waiting.popleft()
            for key in group:
                name, link = f"{prefix}{key}", group.get(key, getlink=True)
                if (count := count + 1 + len(name) // 100) > _MAX_LINKS:
                    raise DamageError(f"it has more than {_MAX_LINKS:,} datasets and groups")
                if isinstance(link, h5py.SoftLink):
                    aliases[name] = link.path[1:] if link.path[:1] == "/" else prefix + link.path
                elif not isinstance(link, h5py.HardLink):
                    self.unread[name] = Placeholder("h5py.ExternalLink")
                elif isinstance(item := group[key], h5py.Dataset):
                    self._add(name, item)
                elif isinstance(item, h5py.Group) and item.id in places:
                    aliases[name] = places[item.id]
                elif isinstance(item, h5py.Group):
                    places[item.id] = name
                    waiting.append((f"{name}/", item))
        for name, target in aliases.items():
            if target in self.entries:
                self.entries[name] = self.entries[target]
            else:
                self.unread[name] = Placeholder("h5py.SoftLink", args=(target,))

    def _add(self, name: str, dataset: Any) -> None:
        h5py, layout, stored = _h5py(), dataset.id.get_create_plist(), dataset.dtype
        is_outside = layout.get_external_count() or layout.get_layout() == h5py.h5d.VIRTUAL
        is_text = h5py.check_string_dtype(stored) is not None
        # Keras stores bfloat16 as opaque pairs of bytes.
        is_bfloat = stored == np.dtype("V2") and str(dataset.attrs.get("dtype")) == "bfloat16"
        is_usable = is_text or is_bfloat or stored.kind in "biufc"
        if is_outside or not is_usable or dataset.shape is None:
            self.unread[name] = Placeholder("h5py.Dataset")
            return
        dtype = dtype_named("bfloat16") if is_bfloat else np.dtype(stored.str)
        spec = plain_spec(dtype, dataset.shape, name=name)
        room = min(dataset.id.get_storage_size(), self._source.size) * _MAX_RATIO
        self._text_bytes += spec.nbytes * is_text  # which are all read together
        if max(spec.nbytes - room, self._text_bytes) > MAX_HEADER_BYTES:
            raise DamageError(f"{name!r} claims {spec.nbytes:,} bytes, far more than it stores")
        if is_text:
            self.texts.append(name)
            return
        is_standard = is_bfloat or dataset.id.get_type() == h5py.h5t.py_create(stored, logical=True)
        if is_standard and (offset := dataset.id.get_offset()) is not None:
            self.entries[name] = Strided(self._source, offset, dtype, spec.shape, name=name)
        else:
            self.entries[name] = _ThroughLibrary(self._source, name, spec, dataset)


class _ThroughLibrary(TensorEntry):
    """A dataset that is in chunks, perhaps compressed, or in an unusual layout."""

    def __init__(self, source: ByteSource, name: str, spec: TensorSpec, dataset: Any) -> None:
        self._source, self._name, self.spec = source, name, spec
        self._chunk_shape: tuple[int, ...] = dataset.chunks or ()
        chunks: list[Any] = []
        if dataset.chunks:
            dataset.id.chunk_iter(chunks.append)
        self._chunks = [(it.chunk_offset, it.byte_offset, it.size) for it in chunks]
        if (stop := max((at + size for _, at, size in self._chunks), default=0)) > source.size:
            raise TruncationError(f"{name!r} ends at byte {stop:,} of {source.size:,}")

    def spans(self, box: Box) -> Iterator[Span]:
        for corner, start, size in self._chunks if all(box) else ():
            axes = zip(box, corner, self._chunk_shape, strict=True)
            if all(at <= wanted[-1] and wanted[0] < at + length for wanted, at, length in axes):
                yield self._source.locate(start, start + size)

    def read(self, box: Box, access: Access) -> np.ndarray:
        if not all(box):
            return np.empty(box_shape(box), self.spec.dtype)
        index = tuple(slice(part.start, part.stop, part.step) for part in box)
        with _opened(self._source) as file:
            array = np.array(file[self._name][index], copy=None)
        is_opaque = array.dtype.kind == "V"
        return (
            array.view(self.spec.dtype) if is_opaque else array.astype(self.spec.dtype, copy=False)
        )


def _with_texts(source: ByteSource, values: dict[str, Any], texts: list[str]) -> dict[str, Any]:
    if not texts:
        return values
    with _opened(source) as file:
        return values | {name: _plain(file[name][()]) for name in texts}


def _plain(value: Any) -> Any:
    match value:
        case np.ndarray() | np.generic():
            item = value.tolist()  # which leaves a long double as it is
            return str(item) if isinstance(item, np.generic) else _plain(item)
        case list() | tuple():
            return [_plain(item) for item in value]
        case bytes():
            return value.decode(errors="surrogateescape")
        case str() | int() | float() | complex():
            return value
    return Placeholder(f"h5py.{type(value).__name__}")
