"""The header of NumPy's .npy format, versions 1 to 3."""

import ast
import math
import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..cache._base import ForkSafeLock
from ._errors import FormatError
from ._validation import (
    DamageError,
    decode_text,
    expect,
    require,
)

NPY_MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 2**17
MAX_AXES = 64  # NumPy's own limit


class ObjectArrayError(FormatError):
    """The array's elements are pickled Python objects."""


class NpyHeader(NamedTuple):
    dtype: np.dtype  # in the file's byte order
    shape: tuple[int, ...]
    fortran_order: bool
    data_start: int


def read_npy_header(read: Callable[[int, int], bytes], *, size: int, url: str) -> NpyHeader:
    """Parse the header of a file of `size` bytes, and check that the data is all there."""
    lead = read(0, 12)
    if len(lead) < 12 or not lead.startswith(NPY_MAGIC):
        raise FormatError(f"{url} is not a .npy file; save it with numpy.save")
    version = lead[6]
    if version not in (1, 2, 3):
        raise FormatError(f"{url} is .npy version {version}; millpond reads versions 1 to 3")
    text_start = 10 if version == 1 else 12
    data_start = text_start + int.from_bytes(lead[8:text_start], "little")
    if data_start > min(size, MAX_HEADER_BYTES):
        raise FormatError(
            f"{url} is truncated or damaged: its header claims {data_start:,} of {size:,} bytes "
            f"(the limit is {MAX_HEADER_BYTES:,}); download or save it again"
        )
    text = read(text_start, data_start)
    try:
        dtype, shape, fortran_order = _parse(
            decode_text(text) if version == 3 else text.decode("latin-1")
        )
    except DamageError as cause:
        raise FormatError(
            f"{url} has a damaged .npy header ({cause!s:.200}); download or save it again"
        ) from cause
    if dtype.hasobject:
        raise ObjectArrayError(
            f"{url} has object dtype, so its data is a pickle, which could run code; "
            "save it again with a numeric dtype"
        )
    data_stop = data_start + math.prod(shape) * dtype.itemsize
    if data_stop > size:
        raise FormatError(
            f"{url} is truncated: its header promises {data_stop:,} bytes and the file holds "
            f"{size:,}; download or save it again"
        )
    return NpyHeader(dtype, shape, fortran_order, data_start)


_silencing = ForkSafeLock()  # two threads at once could leave all warnings off for good


def _interpret(library_parser: Callable[[Any], Any], value: object) -> Any:
    """Python's and NumPy's parsers have no one error for bad input."""
    with _silencing, warnings.catch_warnings(action="ignore"):
        try:
            return library_parser(value)
        except (ArithmeticError, LookupError, MemoryError, RecursionError) as cause:
            raise DamageError("it is malformed, or nested too deeply") from cause
        except (SyntaxError, TypeError, ValueError) as cause:
            raise DamageError(str(cause)) from cause


def _parse(text: str) -> tuple[np.dtype, tuple[int, ...], bool]:
    text = re.sub(r"(?<=\d)L(?=[,)])", "", text)  # Python 2 wrote 3L
    fields = expect(_interpret(ast.literal_eval, text), dict, "the header")
    dtype = _interpret(np.lib.format.descr_to_dtype, require(fields, "descr"))
    shape, fortran_order = require(fields, "shape"), require(fields, "fortran_order")
    if type(shape) is not tuple or not all(type(n) is int and 0 <= n < 2**63 for n in shape):
        raise DamageError("the shape is not a tuple of sizes")
    if dtype.subdtype or dtype.itemsize <= 0 or type(fortran_order) is not bool:
        raise DamageError("the dtype or the order is not valid")
    if len(shape) > MAX_AXES or math.prod(n or 1 for n in shape) * dtype.itemsize >= 2**63:
        raise DamageError("the shape is larger than any array")
    return dtype, shape, fortran_order
