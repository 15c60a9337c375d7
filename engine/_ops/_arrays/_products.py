"""Matrix products and contractions."""

import math
import string
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ..._core import (
    Arrays,
    Call,
    Op,
    Shape,
    Step,
    Tensor,
    accumulator,
    apply,
    as_axes,
    as_tensor,
    broadcast_shapes,
    find_binder,
    get_op,
    is_static,
    kernel,
    register_op,
    require_same,
    widen,
)
from .._elementwise import promoted
from ._reductions import sum, sum_like
from ._views import broadcast_to, moveaxis, reshape, transpose

_SHARED_WORK = range(2**18, 2**30)  # multiply-adds; below this, BLAS keeps to one thread


def _product_shape(a: Shape, b: Shape) -> Shape:
    if len(a) < 2 or len(b) < 2:
        raise ValueError("both inputs must be matrices or stacks of them")
    if None not in (a[-1], b[-2]) and a[-1] != b[-2]:
        raise ValueError(f"{a[-1]} columns do not match {b[-2]} rows")
    return (*broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1])


def _matmul_gradient(call: Call, upstream: Tensor) -> list[Tensor | None]:
    a, b = call.inputs
    return [
        sum_like(matmul(upstream, b.mT), a) if call.needs[0] else None,
        sum_like(matmul(a.mT, upstream), b) if call.needs[1] else None,
    ]


MATMUL = register_op(
    Op(
        "matmul",
        lambda a, b: np.matmul(widen(a), widen(b)),
        shape=_product_shape,
        dtype=require_same,
        gradient=_matmul_gradient,
        inputs=("a", "b"),
    )
)


@kernel(MATMUL, "cpu")
def _bind_matmul(inputs: Arrays, outputs: Arrays) -> Step | None:
    if accumulator(inputs[0].dtype) != inputs[0].dtype:
        return None
    return _bind_as_linear(inputs, outputs) or partial(np.matmul, *inputs, out=outputs[0])


def _bind_as_linear(inputs: Arrays, outputs: Arrays) -> Step | None:
    """After a product, BLAS's threads spin for so long that the kernels which follow run at half
    their speed. So middling products go to the engine's own threads."""
    (a, b), (out,) = inputs, outputs
    if out.ndim != 2 or a.size * b.shape[1] not in _SHARED_WORK or min(*a.shape, b.shape[1]) < 8:
        return None
    binder = find_binder(get_op("linear"), "cpu")
    return binder and binder(inputs, outputs, transposed=False, extras=(), scale=1.0)


def matmul(a: Any, b: Any) -> Tensor:
    """The matrix product. Leading axes broadcast, and a vector stands for a row or a column."""
    a, b = promoted(as_tensor(a), as_tensor(b))
    if a.spec.shape is None or b.spec.shape is None:
        return apply(MATMUL, a, b)
    if b.ndim == 1:
        return matmul(a, b[:, None])[..., 0]
    if a.ndim == 1:
        return matmul(a[None], b)[..., 0, :]
    if a.ndim > 2 and b.ndim == 2 and is_static(a.shape + b.shape):
        # One large product, whose gradient for b needs no stack of partial results.
        rows = reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))
        return reshape(apply(MATMUL, rows, b), (*a.shape[:-1], b.shape[1]))
    return apply(MATMUL, a, b)


def outer(a: Any, b: Any) -> Tensor:
    """Every element of `a` times every element of `b`, as a matrix."""
    return reshape(a, (-1, 1)) * reshape(b, (1, -1))


def dot(a: Any, b: Any) -> Tensor:
    """The sum of products over the last axis of `a` and the second-to-last (or only) of `b`."""
    a, b = as_tensor(a), as_tensor(b)
    if not a.ndim or not b.ndim:
        return a * b
    return matmul(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2))


def tensordot(a: Any, b: Any, axes: int | Sequence[Any] = 2) -> Tensor:
    """The sum of products over paired axes: two lists, or a count of last and first ones."""
    a, b = as_tensor(a), as_tensor(b)
    left, right = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    paired = dict(zip(as_axes(right, b.ndim), as_axes(left, a.ndim), strict=True))
    if any(b.shape[second] != a.shape[first] for second, first in paired.items()):
        raise ValueError(f"the paired axes of {a.spec} and {b.spec} differ in size")
    a_labels = string.ascii_letters[: a.ndim]
    numbers = {n: a.ndim + n for n in range(b.ndim)} | paired
    b_labels = "".join(string.ascii_letters[number] for number in numbers.values())
    return einsum(f"{a_labels},{b_labels}->{''.join(_once(a_labels + b_labels))}", a, b)


def _once(labels: str) -> list[str]:
    return [label for label in labels if labels.count(label) == 1]


def einsum(subscripts: str, *operands: Any) -> Tensor:
    """Einstein summation, contracted from left to right with matrix products.

    All sizes must be known.
    """
    tensors = promoted(*map(as_tensor, operands))
    terms, result = _parse_subscripts(subscripts, tensors)
    for position, term in enumerate(terms):
        tensors[position], terms[position] = _diagonals(tensors[position], term)
    sizes: dict[str, int] = {}
    for term, operand in zip(terms, tensors, strict=True):
        for label, size in zip(term, operand.shape, strict=True):
            sizes[label] = broadcast_shapes((sizes.get(label, 1),), (size,))[0]
    tensors = [broadcast_to(x, [sizes[n] for n in t]) for t, x in zip(terms, tensors, strict=True)]
    total, labels = tensors[0], terms[0]
    for position in range(1, len(terms)):
        later = set(result).union(*terms[position + 1 :])
        total, labels = _contract(total, labels, tensors[position], terms[position], later, sizes)
    return _arrange(total, labels, result)


def _parse_subscripts(subscripts: str, operands: Sequence[Tensor]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with ellipses spelled out."""
    left, arrow, result = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise ValueError(f"{subscripts!r} has {len(terms)} terms for {len(operands)} operands")
    hidden = [
        x.ndim - len(t) + 3 if "..." in t else 0 for t, x in zip(terms, operands, strict=True)
    ]
    batch = "".join(chr(0x100 + axis) for axis in range(max(hidden)))
    if not arrow:
        result = "..." + "".join(sorted(filter(str.isalpha, _once(left))))
    terms = [t.replace("...", batch[len(batch) - n :]) for t, n in zip(terms, hidden, strict=True)]
    result = result.replace("...", batch)
    for term, operand in zip(terms, operands, strict=True):
        if len(term) != operand.ndim or not is_static(operand.shape):
            raise ValueError(f"{subscripts!r} does not fit an operand of {operand.spec}")
    if len(set(result)) != len(result) or not set(result) <= set("".join(terms)):
        raise ValueError(f"the result of {subscripts!r} repeats a label or has an unknown one")
    return terms, result


def _diagonals(x: Tensor, labels: str) -> tuple[Tensor, str]:
    """`x` with the axes that share a label reduced to their diagonal."""
    for label in sorted({each for each in labels if labels.count(each) > 1}):
        axes = [axis for axis, each in enumerate(labels) if each == label]
        if len({x.shape[axis] for axis in axes}) > 1:
            raise ValueError(f"the axes labelled {label!r} of {x.spec} differ in size")
        positions = (np.arange(x.shape[axes[0]]),) * len(axes)
        x = moveaxis(x, axes, range(len(axes)))[positions]
        labels = label + labels.replace(label, "")
    return x, labels


def _arrange(x: Tensor, labels: str, wanted: str) -> Tensor:
    """`x` summed over the labels that are not wanted, with the rest in the wanted order."""
    if dropped := [axis for axis, label in enumerate(labels) if label not in wanted]:
        x = sum(x, dropped, x.dtype)
    kept = [label for label in labels if label in wanted]
    return transpose(x, [kept.index(label) for label in wanted])


def _contract(
    a: Tensor, a_labels: str, b: Tensor, b_labels: str, later: set[str], sizes: dict[str, int]
) -> tuple[Tensor, str]:
    batch = "".join(n for n in a_labels if n in b_labels and n in later)
    inner = "".join(n for n in a_labels if n in b_labels and n not in later)
    rows = "".join(n for n in a_labels if n not in b_labels and n in later)
    columns = "".join(n for n in b_labels if n not in a_labels and n in later)

    def grouped(x: Tensor, labels: str, *groups: str) -> Tensor:
        arranged = _arrange(x, labels, "".join(groups))
        return reshape(arranged, [math.prod(sizes[n] for n in group) for group in groups])

    product = grouped(a, a_labels, batch, rows, inner) @ grouped(b, b_labels, batch, inner, columns)
    labels = batch + rows + columns
    return reshape(product, [sizes[label] for label in labels]), labels
