"""NumPy's dtypes by name, with those of ml_dtypes imported only when a file has them."""

from functools import cache

import numpy as np


@cache
def dtype_named(name: str) -> np.dtype:
    if name.startswith(("bfloat", "float8_", "float6_", "float4_")):
        import ml_dtypes  # noqa: F401  (importing registers the names)
    return np.dtype(name)


def is_floating(dtype: np.dtype) -> bool:
    return dtype.name.startswith(("float", "bfloat"))
