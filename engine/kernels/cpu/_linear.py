"""The linear layer: chooses a product kernel, and cuts the result into tiles for the threads."""

from collections.abc import Sequence

import numpy as np

from ..._dtypes import FLOAT32
from ..._kernels import Arrays, Step, kernel
from ..._ops._layers import LINEAR
from ._launch import NativeStep, launch
from ._layouts import WEIGHT_TYPES, element_strides, is_dense
from ._pool import thread_count
from ._products import (
    BLOCK_ROWS,
    FEW_ROWS,
    PRODUCT_SCRATCH_BYTES,
    Product,
    panel_width,
    product_kernel,
)
from ._target import host

_TILE_COLUMNS = 32  # tiles side by side are joined, so this is only the finest grain
_TILE_ROWS = 1024


def _ceiling(count: int, unit: int) -> int:
    return -(-count // unit)


def _tile(rows: int, columns: int, *, streaming: bool, transposed: bool) -> tuple[int, int]:
    threads = thread_count()
    if streaming and transposed:
        return rows, _TILE_COLUMNS
    if streaming:  # every tile visits every row of the weights, so few and wide is best
        return rows, _ceiling(columns, 16 * threads) * 16
    tile_columns = max(_TILE_COLUMNS, panel_width(host()))
    down = max(_ceiling(rows, _TILE_ROWS), _ceiling(4 * threads, _ceiling(columns, tile_columns)))
    return _ceiling(rows, down * BLOCK_ROWS) * BLOCK_ROWS, tile_columns


@kernel(LINEAR, "cpu")
def _bind_linear(
    inputs: Arrays,
    outputs: Arrays,
    *,
    transposed: bool,
    extras: Sequence[str],
    scale: float,
    encoding=None,
    reduced=False,
) -> Step | None:
    (x, weight, *others), (out,) = inputs, outputs
    named = dict(zip(extras, others, strict=True))
    main = _launch_product(
        x, weight, out, transposed, scale, named.get("bias"), named.get("addend")
    )
    if main is None or "narrow" not in named:
        return main
    low_rank = _launch_product(named["narrow"], named["up"], out, True, 1.0, None, out)
    return low_rank and NativeStep.merge([main, low_rank])


def _launch_product(
    x: np.ndarray,
    weight: np.ndarray,
    out: np.ndarray,
    transposed: bool,
    scale: float,
    bias: np.ndarray | None,
    addend: np.ndarray | None,
) -> NativeStep | None:
    if weight.flags.f_contiguous and not weight.flags.c_contiguous:
        weight, transposed = weight.T, not transposed
    if x.flags.c_contiguous and x.size:
        x = x.reshape(-1, x.shape[-1])
    x_strides, weight_strides = element_strides(x), element_strides(weight)
    if not (
        x.ndim == 2
        and x.dtype == FLOAT32
        and x.size
        and x_strides
        and weight.dtype in WEIGHT_TYPES
        and weight_strides
        and (weight_strides[1] == 1 or weight.shape[1] == 1)
        and is_dense(out if addend is None else addend, out)
        and (bias is None or (bias.dtype == weight.dtype and bias.flags.c_contiguous))
    ):
        return None
    (rows, depth), columns = x.shape, out.shape[-1]
    streaming = rows <= FEW_ROWS and x_strides[1] == 1 and x.nbytes <= PRODUCT_SCRATCH_BYTES
    tile_rows, tile_columns = _tile(rows, columns, streaming=streaming, transposed=transposed)
    product = Product(
        *(x, weight, out, rows, columns, depth),
        left_stride=x_strides[0],
        left_step=x_strides[1],
        right_stride=weight_strides[0],
        out_stride=columns,
        tile_rows=tile_rows,
        tile_columns=tile_columns,
        bias=bias,
        addend=addend,
        scale=float(scale),
    )
    return launch(
        product_kernel(WEIGHT_TYPES[weight.dtype], transposed=transposed, streaming=streaming),
        product,
        tasks=_ceiling(rows, tile_rows) * _ceiling(columns, tile_columns),
        work=rows * columns * depth,
    )
