"""NumPy's dtypes by name, with those of ml_dtypes imported only when a file has them."""

import re
from contextlib import suppress
from functools import cache

import numpy as np

from ..._validation import DamageError

_NUMERIC = re.compile(r"bool|(u?int|b?float|complex)\d{1,3}(_e\d\w{2,12})?|[<>|][biufc]\d\d?")


@cache
def dtype_named(name: str) -> np.dtype:
    if name.startswith(
        ("bfloat", "float8_", "float6_", "float4_", "int2", "int4", "uint2", "uint4")
    ):
        import ml_dtypes  # noqa: F401  (importing registers the names)
    return np.dtype(name)


def numeric_dtype(name: object) -> np.dtype:
    """The dtype that a file names, such as "bfloat16" or "<f4"."""
    if isinstance(name, str) and _NUMERIC.fullmatch(name):
        with suppress(TypeError):
            return dtype_named(name)
    raise DamageError(f"{name!r:.50} is not a numeric dtype")


def is_floating(dtype: np.dtype) -> bool:
    return dtype.name.startswith(("float", "bfloat"))
