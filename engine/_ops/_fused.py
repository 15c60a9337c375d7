"""The op that the fusion pass puts in place of a group of elementwise ops."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._core import Call, Op, Tensor, apply, as_tensor, broadcast_shapes, get_op, register_op
from ._tape import pull_back

# Each instruction is (op name, operand numbers, result dtype). The inputs are numbered first,
# then the instructions' results; the last of those is the output.
Program = tuple[tuple[str, tuple[int, ...], str], ...]


def _interpret(program: Program, inputs: Sequence[Any], run: Callable[..., Any]) -> Any:
    values = list(inputs)
    last_use = {n: position for position, (_, operands, _) in enumerate(program) for n in operands}
    for position, (name, operands, dtype) in enumerate(program):
        attrs = {"dtype": np.dtype(dtype)} if name == "cast" else {}
        values.append(run(get_op(name), *(values[number] for number in operands), **attrs))
        for number in operands:
            if last_use[number] == position:
                values[number] = None
    return values[-1]


def _reference(*arrays: np.ndarray, program: Program) -> np.ndarray:
    return _interpret(program, arrays, lambda op, *x, **attrs: _run_reference(op, x, attrs))


def _run_reference(op: Op, arrays: Sequence[np.ndarray], attrs: dict[str, Any]) -> np.ndarray:
    dtype = op.dtype(*(array.dtype for array in arrays), **attrs)
    return np.asarray(op.reference(*arrays, **attrs), dtype)


def _gradient(call: Call, upstream: Tensor) -> list[Tensor | None]:
    def unfused(inputs: list[Tensor]) -> list[Tensor]:
        return [_interpret(call.attrs["program"], inputs, apply)]

    return pull_back(unfused, call.inputs, call.needs, [upstream])


FUSED = register_op(
    Op(
        "fused",
        _reference,
        shape=broadcast_shapes,
        dtype=lambda *_, program: np.dtype(program[-1][2]),
        gradient=_gradient,
    )
)


def fuse(*expression: Any) -> Tensor:
    """One step in float32, without the passes: `fuse("add", x, ("multiply", y, 0.5))`."""
    leaves: list[Tensor] = []
    steps: list[tuple[str, list[int]]] = []  # leaves are numbered from 0, and steps from -1 down

    def number(term: Any) -> int:
        if isinstance(term, tuple):
            steps.append((term[0], [number(each) for each in term[1:]]))
            return -len(steps)
        leaves.append(as_tensor(term, np.float32))
        if leaves[-1].dtype == np.float32:
            return len(leaves) - 1
        steps.append(("cast", [len(leaves) - 1]))
        return -len(steps)

    number(expression)
    program = tuple(
        (name, tuple(n if n >= 0 else len(leaves) - 1 - n for n in operands), "float32")
        for name, operands in steps
    )
    return apply(FUSED, *leaves, program=program)
