"""Matrix products through cuBLAS, in float32's precision or better unless asked for less."""

import math
from collections.abc import Sequence

from ....tensor_io._cuda import Matrices
from ..._core import FLOAT32, accumulator, bfloat16, is_float
from ._arguments import flat, strided
from ._array import DeviceArray
from ._matvec import Projection, bind_matvec
from ._steps import Arrays, Steps, binds, ceil_div
from ._weights import Matrix

_MAX_WIDENED_BYTES = 64 * 2**20  # of a weight matrix at a time


def _as_blas(x: DeviceArray) -> Matrices | None:
    """BLAS reads a row-major stack [count, rows, columns] as the transposes of its matrices."""
    _, rows, columns = x.shape
    stride, down, across = (step // x.dtype.itemsize for step in x.strides)
    if stride < 0:
        return None
    if (across == 1 or columns == 1) and (down >= columns or rows == 1):
        return Matrices(x.pointer, x.dtype, False, columns if rows == 1 else down, stride)
    if (down == 1 or rows == 1) and (across >= rows or columns == 1):
        return Matrices(x.pointer, x.dtype, True, rows if columns == 1 else across, stride)
    return None


def _gemm(
    steps: Steps, a: DeviceArray, b: DeviceArray, out: DeviceArray, *, alpha: float, beta: float
) -> None:
    """Of stacks. BLAS computes the transpose of `out`, from the transposes of `b` and `a`."""
    count, rows, columns = out.shape
    described = [_as_blas(x) or _as_blas(steps.dense(x)) for x in (b, a, out)]
    sizes = count, columns, rows, a.shape[2]
    steps.then(steps.gpu.multiply, *described, sizes, alpha=alpha, beta=beta)


@binds("matmul")
def _matmul(steps: Steps, inputs: Arrays, outputs: Arrays) -> None:
    (a, b), (out,) = inputs, outputs
    depth, batch = a.shape[-1], out.shape[:-2]
    if not depth:
        steps.fill(out, 0)
    elif not is_float(out.dtype):
        views = strided(out, a[..., :1], b[..., :1, :])
        steps.spread("whole_product", out.size, *views, depth, a.strides[-1], b.strides[-2])
    else:
        with steps.output(out, accumulator(out.dtype)) as wide:
            stacks = [
                steps.reshaped(
                    x.broadcast_to(batch + x.shape[-2:]), (math.prod(batch), *x.shape[-2:])
                )
                for x in (a, b, wide)
            ]
            _gemm(steps, *stacks, alpha=1.0, beta=0.0)


def _dequantize(
    steps: Steps, table: Matrix, out: DeviceArray, *, ids: DeviceArray | None = None, first: int = 0
) -> None:
    """The rows that `ids` name, or else those from `first` on."""
    rows, source = (
        out.size // table.width,
        (table.struct(), table.stored.shape[0], flat(ids), first),
    )
    steps.spread("dequantize", rows * ceil_div(table.width, 8), *source, out, rows)


@binds("quantized_rows")
def _quantized_rows(
    steps: Steps,
    inputs: Arrays,
    outputs: Arrays,
    *,
    encoding: str,
    block: Sequence[int] | None = None,
) -> None:
    stored, ids, *scales = inputs
    table = Matrix.dense(steps, stored, *scales, encoding=encoding, block=block)
    _dequantize(steps, table, outputs[0], ids=steps.dense(ids))


def _project(
    steps: Steps, x: DeviceArray, projection: Projection, *, reduced: bool = False
) -> None:
    if bind_matvec(steps, x, projection):
        return
    matrix, out, addend, bias, scale = projection
    weight = matrix.stored
    terms = [term for term in (addend, bias) if term is not None]
    if len(terms) == 2:
        steps.map("add", out, *terms)
    elif terms and terms[0] is not out:
        steps.copy(out, terms[0])
    beta = float(bool(terms))
    if not x.shape[1]:
        if not terms:
            steps.fill(out, 0)
    elif weight.dtype == bfloat16 and out.dtype == FLOAT32:
        parts = [steps.dense(x, bfloat16)] if reduced else _exact_parts(steps, x)
        for part in parts:
            _gemm(steps, part[None], weight.swapaxes(0, 1)[None], out[None], alpha=scale, beta=beta)
            beta = 1.0
    else:
        x = x if x.dtype == out.dtype else steps.dense(x, out.dtype)
        if weight.dtype == out.dtype:
            _gemm(steps, x[None], weight.swapaxes(0, 1)[None], out[None], alpha=scale, beta=beta)
        else:
            steps.then(_multiply_widened, x, matrix, out, alpha=scale, beta=beta)


def _exact_parts(steps: Steps, x: DeviceArray) -> list[DeviceArray]:
    """Three bfloat16 arrays that add up to `x`, the smallest first."""
    parts = steps.scratch([3, *x.shape], bfloat16)
    steps.spread("split_bfloat", x.size, steps.dense(x, FLOAT32), parts, x.size)
    return [parts[2], parts[1], parts[0]]


def _multiply_widened(x: DeviceArray, matrix: Matrix, out: DeviceArray, **factors: float) -> None:
    """Widens a run of the weight's rows at a time. It takes the room for them anew in each call,
    or a plan would keep some for every weight of a model."""
    steps, depth, weight = Steps(x.gpu), x.shape[1], matrix.stored
    at_once = min(max(1, _MAX_WIDENED_BYTES // (depth * out.dtype.itemsize)), weight.shape[0])
    room = steps.scratch([at_once, depth], out.dtype)
    for start in range(0, weight.shape[0], at_once):
        rows = weight[start : start + at_once]
        wide = room[: rows.shape[0]]
        if matrix.encoding is None:
            steps.copy(wide, rows)
        else:
            with steps.output(wide, FLOAT32) as floats:
                _dequantize(steps, matrix, floats, first=start)
        columns = out[None, :, start : start + at_once]
        _gemm(steps, x[None], wide.swapaxes(0, 1)[None], columns, **factors)
    steps()


@binds("linear")
def _linear(
    steps: Steps,
    inputs: Arrays,
    outputs: Arrays,
    *,
    transposed: bool,
    extras: Sequence[str],
    scale: float,
    encoding: str | None = None,
    block: Sequence[int] | None = None,
    reduced: bool = False,
) -> None:
    rows = math.prod(outputs[0].shape[:-1])

    def matrix(array: DeviceArray) -> DeviceArray:
        return steps.reshaped(array, (rows, array.shape[-1]))

    (x, weight, *others), out = inputs, matrix(outputs[0])
    named = dict(zip(extras, others, strict=True))
    addend = matrix(steps.dense(named["addend"], out.dtype)) if "addend" in named else None
    bias = steps.dense(named["bias"]) if "bias" in named else None
    if encoding:
        weights = Matrix.dense(steps, weight, named.get("scales"), encoding=encoding, block=block)
    else:
        weights = Matrix(weight) if transposed else Matrix(weight).transposed()
    projection = Projection(weights, out, addend, bias, float(scale))
    _project(steps, matrix(x), projection, reduced=reduced)
    if "narrow" in named:
        _project(
            steps, matrix(named["narrow"]), Projection(Matrix(named["up"]), out, out, None, 1.0)
        )
