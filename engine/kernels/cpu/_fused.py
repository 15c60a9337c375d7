"""One loop over memory for a whole program of elementwise ops."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..._core import FLOAT32, Arrays, Step, fallback_kernel, kernel
from ..._ops import FUSED, Program
from ._threads._launch import launch
from .jit import _math

if TYPE_CHECKING:
    from .jit._code import Code
    from .jit._values import Pointer, Value

_CHUNK = 8192  # elements in a task
_WORTH_COMPILING = 2**16  # elements, for an op by itself
_READ = {"bool", "bfloat16", "float16", "float32", "float64"}


def _exact(instruction: str) -> Callable[[Value, Value], Value]:
    """Arithmetic that is never contracted to multiply-add, so it rounds as NumPy does."""
    return lambda x, y: type(x)(x.code, getattr(x.code.builder, instruction)(x.ir, y.ir))


def _erf(x: Value) -> Value:
    builder, name = x.code.builder, "erff" if str(x.element) == "float" else "erf"
    result = x.ir
    for lane in range(x.lanes):
        single = x.code.call(name, x.element, x.shuffle(x, [lane]).ir if x.lanes > 1 else x.ir)
        position = x.code.value(lane).ir
        result = builder.insert_element(result, single, position) if x.lanes > 1 else single
    return type(x)(x.code, result)


def _unless_nan(x: Value, otherwise: Value) -> Value:
    return x.code.select(x.differs(x), x, otherwise)


_ON_FLOATS: dict[str, Callable[..., Value]] = {
    "add": _exact("fadd"),
    "subtract": _exact("fsub"),
    "multiply": _exact("fmul"),
    "divide": _exact("fdiv"),
    "negative": lambda x: -x,
    "square": lambda x: _exact("fmul")(x, x),
    "reciprocal": lambda x: 1.0 / x,
    "abs": lambda x: x.code.absolute(x),
    "sqrt": lambda x: x.code.sqrt(x),
    "rsqrt": lambda x: 1.0 / x.code.sqrt(x),
    "relu": lambda x: x.code.maximum(0.0, x),
    "maximum": lambda x, y: _unless_nan(x, x.code.maximum(x, y)),
    "minimum": lambda x, y: _unless_nan(x, x.code.minimum(x, y)),
    "erf": _erf,
    "less": lambda x, y: x < y,
    "less_equal": lambda x, y: x <= y,
    "greater": lambda x, y: x > y,
    "greater_equal": lambda x, y: x >= y,
    "equal": lambda x, y: x.equals(y),
    "not_equal": lambda x, y: x.differs(y),
    "where": lambda condition, x, y: x.code.select(condition, x, y),
}
_EMITTERS: dict[str, dict[str, Callable[..., Value]]] = {  # by the dtype of the last operand
    "float64": _ON_FLOATS,
    "float32": {**_ON_FLOATS, "exp": _math.exp, "tanh": _math.tanh, "sigmoid": _math.sigmoid},
    "bool": {
        **dict.fromkeys(("logical_and", "bitwise_and"), lambda x, y: x & y),
        **dict.fromkeys(("logical_or", "bitwise_or"), lambda x, y: x | y),
        **dict.fromkeys(("logical_not", "invert"), lambda x: x ^ 1),
    },
}


def can_emit(name: str, operand_dtype: str, result_dtype: str) -> bool:
    """Whether a program may hold this op, given its last operand's dtype."""
    if name == "cast":
        return operand_dtype in _READ and result_dtype in ("float32", "float64")
    return name in _EMITTERS.get(operand_dtype, ())


def _cast(x: Value, dtype: str) -> Value:
    from .jit._values import F32, F64

    target = F64 if dtype == "float64" else F32
    if not x.is_real:
        return x.convert("uitofp", target)
    return x if x.element == target else x.convert("fpext" if target == F64 else "fptrunc", target)


def _emit_fused(
    code: Code, program: Program, dtypes: tuple[str, ...], repeats: tuple[bool, ...], rank: int
) -> None:
    """Rows lie along `rank` outer axes. An input that `repeats` has one value for a whole row."""
    from .jit._values import I8

    def pointer(dtype: str) -> Pointer:
        return code.pointer("uint8" if dtype == "bool" else dtype)

    def load(source: Pointer, index: Value | int, lanes: int) -> Value:
        value = source.load(index, lanes)
        return value.differs(0) if source.dtype == "uint8" else value

    output, width, chunks = pointer(program[-1][2]), code.integer(), code.integer()
    sizes = code.integers(rank)
    inputs = [(pointer(dtype), code.integers(rank)) for dtype in dtypes]
    kinds = [*dtypes, *(dtype for _, _, dtype in program)]
    with code.loop(code.start, code.stop) as task:
        row = rest = task // chunks
        starts = [source for source, _ in inputs]
        for axis in reversed(range(rank)):
            position, rest = rest % sizes[axis], rest // sizes[axis]
            starts = [
                at + position * each[1][axis] for at, each in zip(starts, inputs, strict=True)
            ]
        held = [load(at, 0, 1) if same else None for at, same in zip(starts, repeats, strict=True)]
        target = output + row * width

        def body(index: Value, lanes: int) -> None:
            values = [
                load(at, index, lanes) if value is None else value.splat(lanes)
                for at, value in zip(starts, held, strict=True)
            ]
            for name, numbers, dtype in program:
                operands = [values[number] for number in numbers]
                if name == "cast":
                    values.append(_cast(operands[0], dtype))
                else:
                    values.append(_EMITTERS[kinds[numbers[-1]]][name](*operands))
            result = values[-1]
            target.store(index, result if result.is_real else result.convert("zext", I8))

        first = task % chunks * _CHUNK
        code.sweep(first, code.minimum(first + _CHUNK, width), body)


def _coalesce(shape: Sequence[int], arrays: Arrays) -> list[tuple[int, list[int]]]:
    """The fewest axes, as (size, each array's stride in bytes), that visit the same elements."""
    strides = [(it if it.shape == shape else np.broadcast_to(it, shape)).strides for it in arrays]
    axes: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(shape):
        steps = [each[axis] for each in strides]
        if axes and axes[-1][1] == [step * size for step in steps]:
            axes[-1] = (axes[-1][0] * size, steps)
        elif size != 1:
            axes.append((size, steps))
    return axes


@kernel(FUSED, "cpu")
def _bind(inputs: Arrays, outputs: Arrays, *, program: Program) -> Step | None:
    (output,) = outputs
    dtypes = tuple(array.dtype.name for array in inputs)
    kinds = [*dtypes, *(dtype for _, _, dtype in program)]
    is_narrowing = kinds == ["float32", "bfloat16"] and program[0][0] == "cast"  # storing rounds
    is_known = all(can_emit(name, kinds[x[-1]], dtype) for name, x, dtype in program)
    if output.size < 2 or not (is_known or is_narrowing):
        return None
    if any(stride % array.itemsize for array in inputs for stride in array.strides):
        return None
    *outer, (width, inner) = _coalesce(output.shape, inputs)
    if any(step not in (0, array.itemsize) for step, array in zip(inner, inputs, strict=True)):
        return None
    chunks = math.ceil(width / _CHUNK)
    arguments: list[np.ndarray | int] = [output, width, chunks, *(size for size, _ in outer)]
    for number, array in enumerate(inputs):
        arguments += [array, *(steps[number] // array.itemsize for _, steps in outer)]
    emitter = (_emit_fused, program, dtypes, tuple(step == 0 for step in inner), len(outer))
    return launch(emitter, arguments, tasks=output.size // width * chunks, work=output.size)


def _bind_alone(name: str, inputs: Arrays, outputs: Arrays) -> Step | None:
    if outputs[0].size < _WORTH_COMPILING or outputs[0].dtype != FLOAT32:
        return None
    return _bind(inputs, outputs, program=((name, tuple(range(len(inputs))), "float32"),))


for _name in ("relu", "where"):  # NumPy takes these one element at a time
    fallback_kernel(_name, "cpu", functools.partial(_bind_alone, _name))
