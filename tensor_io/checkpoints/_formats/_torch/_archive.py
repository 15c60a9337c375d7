"""torch.save's zip format: a pickle that describes tensors, and one member for each storage."""

import io
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from ...._errors import FormatError
from ...._validation import DamageError, require
from ..._layout import (
    COPY,
    Access,
    Box,
    ByteSource,
    Contents,
    InMemory,
    Leaf,
    Span,
    Strided,
    TensorEntry,
    map_leaves,
    parsing,
    warn_left_out,
)
from .._zip import read_whole
from ._allowlist import Storage, StoredTensor
from ._flatten import Flattened
from ._unpickle import Unpickled

_UNREAD = (
    "millpond does not read one rank's piece of a distributed tensor, a tensor's own attributes, "
    "or sparse, quantized, meta and other wrapped tensors; save them as plain tensors, or with "
    "torch.distributed.checkpoint"
)


def read_archive(url: str, members: Mapping[str, ByteSource]) -> Contents:
    paths = (name.partition("/") for name in members)
    folder = next(folder for folder, _, rest in paths if rest == "data.pkl")
    with parsing(url, "PyTorch file"):
        order = members.get(f"{folder}/byteorder")
        is_big_endian = order is not None and read_whole(order) == b"big"
        pickled = members[f"{folder}/data.pkl"]
        return bind_tensors(
            Unpickled(io.BytesIO(read_whole(pickled))),
            pickled,
            lambda storage: require(members, f"{folder}/data/{storage.key}"),
            is_big_endian=is_big_endian,
        )


def bind_tensors(
    pickle: Unpickled,
    home: ByteSource,
    source_of: Callable[[Storage], ByteSource],
    *,
    is_big_endian: bool = False,
) -> Contents:
    flat = Flattened(pickle)
    entries = {}
    for name, tensor in flat.tensors.items():
        if (data := tensor.storage.data) is None:
            entries[name] = _entry(name, tensor, source_of(tensor.storage), is_big_endian)
        else:
            entries[name] = _entry(name, tensor, InMemory(data, home), False)
    warn_left_out(home.url, flat.unread, _UNREAD)
    return Contents(entries, flat.metadata, partial(_nest, flat.nest, flat.tensors, entries))


def _nest(
    nest: Any, tensors: Mapping[str, StoredTensor], entries: Mapping[str, TensorEntry]
) -> Any:
    by_view: dict[object, Leaf] = {}  # tied tensors are equal views of one storage
    leaves = {}
    for name, it in tensors.items():
        place = (it.storage.key, it.storage.first + it.first, it.shape, it.strides)
        view = (place, it.dtype, it.conjugate, it.negate)
        leaves[it] = by_view.setdefault(view, Leaf(name, entries[name], "torch"))
    return map_leaves(nest, leaves.__getitem__, kind=StoredTensor)


def _entry(name: str, tensor: StoredTensor, source: ByteSource, is_big_endian: bool) -> TensorEntry:
    storage, dtype = tensor.storage, tensor.dtype
    if storage.count * storage.dtype.itemsize != source.size:
        raise DamageError(f"the storage of {name!r} is not the size that the pickle gives it")
    if is_big_endian and dtype.itemsize > 1:
        if dtype.isbuiltin != 1:
            raise FormatError(
                f"{source.url} holds {name!r} as big-endian {dtype}, which NumPy cannot swap; "
                "load and save it with PyTorch on a little-endian machine"
            )
        dtype = dtype.newbyteorder(">")
    offset = (storage.first + tensor.first) * dtype.itemsize
    entry: TensorEntry = Strided(source, offset, dtype, tensor.shape, tensor.strides, name=name)
    if tensor.conjugate and dtype.kind == "c":
        entry = _Flagged(entry, np.conjugate)
    if tensor.negate and dtype.kind != "b":
        entry = _Flagged(entry, np.negative)
    return entry


class _Flagged(TensorEntry):
    """A view that PyTorch marked as conjugated or negated, without touching its storage."""

    def __init__(self, stored: TensorEntry, operation: np.ufunc) -> None:
        self._stored, self._operation, self.spec = stored, operation, stored.spec

    def spans(self, box: Box) -> Iterator[Span]:
        return self._stored.spans(box)

    def read(self, box: Box, access: Access) -> np.ndarray:
        values = self._stored.read(box, COPY)
        return self._operation(values, out=values)
