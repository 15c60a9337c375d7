"""PyTorch's first format: a tar archive of `storages`, `tensors` and a `pickle` that uses them."""

import struct
import tarfile
from typing import Any

from ...._errors import FormatError
from ...._npy import MAX_AXES
from ...._validation import DamageError, TruncationError, expect, raised_by_library, require
from ..._layout import (
    MAX_HEADER_BYTES,
    ByteSource,
    Contents,
    HeaderFile,
    Placeholder,
    checked_sizes,
    parsing,
    part_of,
)
from ._allowlist import Storage, StoredTensor, storage_dtype
from ._archive import bind_tensors
from ._unpickle import Unpickled

_MEMBERS = {"sys_info", "pickle", "tensors", "storages"}


def read_tar(source: ByteSource) -> Contents:
    with parsing(source.url, "tar archive"):
        members = _members(source)
    if members.keys() - {"sys_info"} != _MEMBERS - {"sys_info"}:
        raise FormatError(f"{source.url} is a tar archive, but not PyTorch's; unpack it first")
    with parsing(source.url, "PyTorch file"):
        storages, sources = _storages(members["storages"])
        tensors = _tensors(_file(members["tensors"]), storages)
        pickle = Unpickled(_file(members["pickle"]), storages | tensors)
        return bind_tensors(pickle, source, lambda storage: require(sources, storage.key))


def _file(source: ByteSource) -> HeaderFile:
    return HeaderFile(source, budget=MAX_HEADER_BYTES)


def _members(source: ByteSource) -> dict[str, ByteSource]:
    """Stops at the first member that PyTorch would not have written."""
    members: dict[str, ByteSource] = {}
    try:
        with tarfile.open(fileobj=_file(source), mode="r:") as archive:
            for info in archive:
                if info.name not in _MEMBERS or info.name in members:
                    return {}
                start, size = checked_sizes([info.offset_data, info.size], what=info.name)
                members[info.name] = part_of(source, start, size, name=info.name)
    except (tarfile.TarError, OverflowError, RecursionError, ValueError) as cause:
        if not raised_by_library(cause) or isinstance(cause, FormatError):
            raise
        raise TruncationError(str(cause)) from cause
    return members


def _numbers(file: HeaderFile, count: int) -> tuple[int, ...]:
    if len(data := file.read(8 * count)) < 8 * count:
        raise TruncationError("a record is cut short")
    return checked_sizes(struct.unpack(f"<{count}q", data), what="a record")


def _record(value: object, length: int) -> Any:
    if len(fields := expect(value, tuple | list, "a record")) != length:
        raise DamageError(f"a record has {len(fields)} fields and not {length}")
    return fields


def _key(value: object) -> str:
    return str(checked_sizes([value], what="a key")[0])


def _storages(source: ByteSource) -> tuple[dict[str, Storage], dict[str, ByteSource]]:
    storages, sources, file = {}, {}, _file(source)
    for _ in range(expect(Unpickled(file).value, int, "a count")):
        key, _, kind = _record(Unpickled(file).value, 3)
        dtype, (count,) = storage_dtype(expect(kind, Placeholder, "a type")), _numbers(file, 1)
        storages[key] = Storage(key := _key(key), dtype, count, 0)
        sources[key] = part_of(source, file.tell(), count * dtype.itemsize, name=f"storage {key}")
        # A new file for each, since what one reads ahead counts against its budget.
        position, file = file.tell() + sources[key].size, _file(source)
        file.seek(position)
    for view in expect(Unpickled(file).value, list, "its list of views"):
        key, base, first, _ = checked_sizes(_record(view, 4), what="a view")
        root = require(storages, str(base))
        storages[str(key)] = Storage(root.key, root.dtype, root.count, root.first + first)
    return storages, sources


def _tensors(file: HeaderFile, storages: dict[str, Storage]) -> dict[str, StoredTensor]:
    tensors = {}
    for _ in range(expect(Unpickled(file).value, int, "a count")):
        key, storage_key, _ = _record(Unpickled(file).value, 3)
        storage = require(storages, _key(storage_key))
        if (axes := int.from_bytes(file.read(8)[:4], "little")) > MAX_AXES:
            raise DamageError(f"a tensor has more than {MAX_AXES} axes")
        shape, strides, (first,) = (_numbers(file, count) for count in (axes, axes, 1))
        if not axes:  # an empty tensor, since scalars did not exist yet
            shape, strides = (0,), (1,)
        tensor = StoredTensor(storage, storage.dtype, first, shape, strides, False, False)
        tensors[_key(key)] = tensor
    return tensors
