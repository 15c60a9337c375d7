"""Elementwise ops, alone and fused."""

from functools import lru_cache, partial
from typing import Any

import numpy as np

from ....tensor_io._cuda import Gpu
from ..._core import BOOL, DType, accumulator
from ..._ops import FUSED, Program
from ._arguments import c_type, strided
from ._sources import enum, expand
from ._steps import Arrays, Steps, binds


def _scalar_op(name: str, dtype: DType) -> str:
    return "logical_not" if name == "invert" and dtype == BOOL else name


def _bind_map(name: str, steps: Steps, inputs: Arrays, outputs: Arrays, **_: Any) -> None:
    steps.map(_scalar_op(name, inputs[0].dtype), outputs[0], *inputs)


for _name in enum("scalar.cuh", "Op"):
    binds(_name)(partial(_bind_map, _name))


@binds("add_n")
def _add_n(steps: Steps, inputs: Arrays, outputs: Arrays) -> None:
    with steps.output(outputs[0], accumulator(outputs[0].dtype)) as total:
        if len(inputs) == 1:
            steps.copy(total, inputs[0])
        for number, term in enumerate(inputs[1:]):
            steps.map("add", total, total if number else inputs[0], term)


def can_fuse(name: str, *dtypes: str) -> bool:
    known = enum("common.cuh", "DType")
    return name in enum("scalar.cuh", "Op") and all(dtype in known for dtype in dtypes)


def fused_source(program: Program, input_dtypes: tuple[DType, ...]) -> str:
    """A kernel named `fused`. Its ops and dtypes are constants, so no choice is left to make."""
    dtypes = list(input_dtypes)
    parameters = "".join(f", FIXED View input{number}" for number in range(len(dtypes)))
    lines = [
        f"auto x{n} = load<{c_type(x)}>(address(extent, input{n}, index), {x.name.upper()});"
        for n, x in enumerate(dtypes)
    ]
    for name, operands, result in program:
        given, returned = dtypes[operands[-1]], np.dtype(result)
        arguments = ", ".join([_scalar_op(name, given).upper(), *(f"x{n}" for n in operands)])
        value = f"compute<{c_type(given)}>({arguments})"
        lines.append(
            f"auto x{len(dtypes)} = as_stored<{c_type(returned)}>({value}, {result.upper()});"
        )
        dtypes.append(returned)
    lines.append(
        f"store(address(extent, out, index), {dtypes[-1].name.upper()}, x{len(dtypes) - 1});"
    )
    body = "\n".join(lines)
    return expand(
        '#include "scalar.cuh"\n'
        f"__global__ void fused(FIXED Extent extent, FIXED View out{parameters}) {{\n"
        f"EACH(index, extent.count) {{\n{body}\n}}\n}}\n"
    )


@lru_cache(maxsize=1024)
def _fused_kernel(gpu: Gpu, program: Program, dtypes: tuple[DType, ...]) -> Any:
    return gpu.compile(fused_source(program, dtypes), ["fused"], exact=True)["fused"]


@binds(FUSED.name)
def _fused(steps: Steps, inputs: Arrays, outputs: Arrays, *, program: Program) -> None:
    function = _fused_kernel(steps.gpu, program, tuple(array.dtype for array in inputs))
    steps.spread(function, outputs[0].size, *strided(outputs[0], *inputs))
