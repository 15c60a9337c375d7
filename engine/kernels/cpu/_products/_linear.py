"""The linear layer: chooses a product kernel, and cuts the result into tiles for the threads."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...._core import FLOAT32, Arrays, kernel
from ...._ops import LINEAR
from .._layouts import element_strides, is_dense, weight_type
from .._threads._launch import NativeStep, launch
from .._threads._pool import thread_count
from ..jit._target import host
from ._blocked import BLOCK_ROWS, MAX_RANK, blocked_kernel, panel_width
from ._operands import Right, describe_right, round_left
from ._streaming import streaming_kernel
from ._tiles import Product

_STREAMED_COLUMNS = 16  # a cache line of the result; tiles side by side are joined
_ROWS_WORTH_PACKING_FOR = 128
_MAX_TILE_ROWS = 1024


def _ceiling(count: int, unit: int) -> int:
    return -(-count // unit)


def _tile(rows: int, columns: int, *, streaming: bool, transposed: bool) -> tuple[int, int]:
    threads = thread_count()
    if streaming and transposed:
        return rows, _STREAMED_COLUMNS
    if streaming:  # every tile visits every row of the weights, so few and wide is best
        return rows, _ceiling(columns, 16 * threads) * 16
    tile_columns = max(32, panel_width(host()))
    # A thread that has rows of its own finds them in its cache again in the next layer.
    down = max(
        _ceiling(rows, _MAX_TILE_ROWS),
        min(threads, rows // _ROWS_WORTH_PACKING_FOR),
        _ceiling(4 * threads, _ceiling(columns, tile_columns)),
    )
    return _ceiling(rows, down * BLOCK_ROWS) * BLOCK_ROWS, tile_columns


def launch_linear(
    inputs: Arrays,
    outputs: Arrays,
    *,
    transposed: bool,
    extras: Sequence[str],
    scale: float,
    encoding: str | None = None,
    block: Sequence[int] | None = None,
    reduced: bool = False,
) -> NativeStep | None:
    (x, weight, *others), (out,) = inputs, outputs
    named = dict(zip(extras, others, strict=True))
    terms = {"bias": named.get("bias"), "addend": named.get("addend")}
    right = describe_right(weight, transposed, encoding, named.get("scales"), block)
    if not right or "narrow" not in named:
        return _launch_product(x, right, out, scale, reduced, **terms)
    narrow, up = named["narrow"], named["up"]
    is_blocked = out.size > right.streamed_rows * out.shape[-1]
    is_plain = is_dense(narrow) and up.dtype == FLOAT32 and element_strides(up)
    if is_blocked and is_plain and up.shape[1] <= MAX_RANK:
        return _launch_product(x, right, out, scale, reduced, low_rank=(narrow, up), **terms)
    main = _launch_product(x, right, out, scale, reduced, **terms)
    low_rank = _launch_product(narrow, describe_right(up), out, addend=out)
    return main and low_rank and main.then(low_rank)


kernel(LINEAR, "cpu")(launch_linear)


def _low_rank_fields(narrow: np.ndarray, up: np.ndarray) -> dict[str, Any]:
    step, stride = (each // up.itemsize for each in up.strides)
    return {"narrow": narrow, "up": up, "up_stride": stride, "up_step": step, "rank": up.shape[1]}


def _launch_product(
    x: np.ndarray,
    right: Right | None,
    out: np.ndarray,
    scale: float = 1.0,
    reduced: bool = False,
    *,
    bias: np.ndarray | None = None,
    addend: np.ndarray | None = None,
    low_rank: tuple[np.ndarray, np.ndarray] | None = None,
) -> NativeStep | None:
    if x.flags.c_contiguous and x.size:
        x = x.reshape(-1, x.shape[-1])
    x_strides = element_strides(x)
    bias_type = "float32" if bias is None else weight_type(bias)
    if not (
        right
        and x.ndim == 2
        and x.dtype == FLOAT32
        and x.size
        and x_strides
        and bias_type
        and is_dense(out if addend is None else addend, out)
    ):
        return None
    (rows, depth), columns = x.shape, out.shape[-1]
    streaming = rows <= right.streamed_rows and x_strides[1] == 1
    left = round_left(x, right, columns, streamed_rows=rows * streaming, reduced=reduced)
    tile_rows, tile_columns = _tile(rows, columns, streaming=streaming, transposed=right.transposed)
    product = Product(
        *(left.array, right.array, out, rows, columns, depth),
        left_stride=left.stride,
        left_step=1 if left.rounding else x_strides[1],
        out_stride=columns,
        tile_rows=tile_rows,
        tile_columns=tile_columns,
        bias=bias,
        addend=addend,
        scale=float(scale),
        scales=right.scales,
        **right.strides,
        **(_low_rank_fields(*low_rank) if low_rank else {}),
    )
    types = right.types(bias=bias_type, rounding=left.rounding, low_rank=bool(low_rank))
    step = launch(
        streaming_kernel(types, rows) if streaming else blocked_kernel(types),
        product,
        tasks=_ceiling(rows, tile_rows) * _ceiling(columns, tile_columns),
        work=rows * columns * depth,
        writes=out,
    )
    return left.step.then(step) if left.step else step
