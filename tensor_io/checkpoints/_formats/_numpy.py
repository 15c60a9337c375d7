"""NumPy's .npy, one array named "data", and .npz, a zip archive of them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ..._npy import ObjectArrayError, read_npy_header
from ..._validation import DamageError
from .._layout import (
    COPY,
    ByteSource,
    Contents,
    Placeholder,
    Strided,
    TensorEntry,
    parsing,
    row_major_strides,
    warn_left_out,
    whole,
)

_HEADERS_AHEAD = 32


def read_npy(source: ByteSource) -> Contents:
    return Contents({"data": _entry(source, "data", url=source.url)}, {})


def read_npz(url: str, members: Mapping[str, ByteSource]) -> Contents:
    arrays = [(name[:-4], member) for name, member in members.items() if name.endswith(".npy")]
    entries: dict[str, TensorEntry] = {}
    others: dict[str, TensorEntry | Placeholder] = {}
    for number, (name, member) in enumerate(arrays):
        if number % _HEADERS_AHEAD == 0:
            for _, coming in arrays[number : number + _HEADERS_AHEAD]:
                coming.locate(0, 1).prefetch()
        try:
            entry = _entry(member, name, url=f"{name!r} in {url}")
        except ObjectArrayError:
            others[name] = Placeholder("numpy.object_")
        else:
            (others if entry.spec.dtype.kind in "SU" else entries)[name] = entry
    pickled = [name for name, value in others.items() if isinstance(value, Placeholder)]
    warn_left_out(url, pickled, "they are pickled objects; save their arrays by name")
    return Contents(entries, partial(_read_others, url, others))


def _entry(source: ByteSource, name: str, *, url: str) -> TensorEntry:
    dtype, shape, fortran_order, start = read_npy_header(source.read, size=source.size, url=url)
    strides = row_major_strides(shape[::-1])[::-1] if fortran_order else None
    with parsing(url, ".npy file"):
        return Strided(source, start, dtype, shape, strides, name=name)


def _read_others(url: str, others: Mapping[str, TensorEntry | Placeholder]) -> dict[str, Any]:
    metadata: dict[str, Any] = dict(others)
    for name, entry in others.items():
        if isinstance(entry, TensorEntry):
            text = entry.read(whole(entry.spec.shape), COPY)
            with parsing(url, ".npz file"):
                if text.dtype.kind == "U" and (text.ravel().view("u4") > 0x10FFFF).any():
                    raise DamageError(f"{name!r} is not Unicode text")
                metadata[name] = text.tolist() if text.size else []
    return metadata
