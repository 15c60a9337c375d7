"""Ops that are a formula in other ops, given a name so that one kernel can do all of it."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from .._core import (
    Call,
    DType,
    DTypeError,
    EagerTensor,
    Op,
    Shape,
    Tensor,
    accumulator,
    apply,
    building,
    is_float,
    promote,
    register_op,
    sharpen,
)
from ._tape import pull_back

Formula = Callable[..., Any]


def widest_float(*dtypes: DType, **_: Any) -> DType:
    """A dtype rule: layers read narrow floats, and answer in float32 or better."""
    return _widest_float(dtypes)


@lru_cache(maxsize=256)
def _widest_float(dtypes: tuple[DType, ...]) -> DType:
    if not is_float(dtypes[0]):
        raise DTypeError(f"needs floats, not {dtypes[0]}; cast it first")
    widest = accumulator(dtypes[0])
    for dtype in filter(is_float, dtypes):
        widest = promote(widest, accumulator(dtype))
    return widest


def formula_op(
    name: str, formula: Formula, *, shape: Callable[..., Any], fused_gradients: Sequence[int] = ()
) -> Op:
    """Registers the op, with the formula as its reference and the source of its gradient.

    `name_backward` is registered too. It takes the inputs and then the upstream gradient, and
    gives the gradients of the inputs in its attribute `of`: those among `fused_gradients`.
    """

    def forward(*inputs: Tensor, **attrs: Any) -> list[Tensor]:
        dtype = widest_float(*(each.dtype for each in inputs))
        return [formula(*(x.astype(dtype) if is_float(x.dtype) else x for x in inputs), **attrs)]

    def backward(*operands: Tensor, of: Sequence[int], **attrs: Any) -> list[Any]:
        *inputs, upstream = operands
        needs = [index in of for index in range(len(inputs))]
        gradients = formula_gradient(forward, Call(inputs, (), attrs, needs), upstream)
        return [gradients[index] for index in of]

    def gradient(call: Call, upstream: Tensor) -> list[Tensor | None]:
        of = tuple(index for index in fused_gradients if any(call.needs[index : index + 1]))
        others = [needed and index not in of for index, needed in enumerate(call.needs)]
        gradients = formula_gradient(forward, call._replace(needs=others), upstream)
        if of:
            of = tuple(index for index in fused_gradients if index < len(call.inputs))
            fused = apply(f"{name}_backward", *call.inputs, upstream, of=of, **call.attrs)
            for index, each in zip(of, fused, strict=True):
                gradients[index] = each
        return gradients

    def backward_shapes(*shapes: Shape, of: Sequence[int], **attrs: Any) -> list[Shape]:
        """A kernel trusts this, and a saved graph may call the op with anything."""
        *inputs, upstream = shapes
        sharpen(shape(*inputs, **attrs), upstream)
        if list(of) != [index for index in fused_gradients if index < len(inputs)]:
            raise ValueError(f"it does not give the gradients of inputs {of}")
        return [inputs[index] for index in of]

    if fused_gradients:
        register_op(
            Op(
                f"{name}_backward",
                partial(evaluate_formula, backward),
                shape=backward_shapes,
                dtype=lambda *dtypes, of, **_: [dtypes[index] for index in of],
                gradient=partial(formula_gradient, backward),
                multiple=True,
            )
        )

    def reference(*arrays: np.ndarray, **attrs: Any) -> np.ndarray:
        return evaluate_formula(forward, *arrays, **attrs)[0]

    return register_op(Op(name, reference, shape=shape, dtype=widest_float, gradient=gradient))


def evaluate_formula(formula: Formula, /, *arrays: np.ndarray, **attrs: Any) -> list[np.ndarray]:
    """A formula's results for these arrays, unseen by any graph or tape."""
    with building(None):
        return [result._storage() for result in formula(*map(EagerTensor, arrays), **attrs)]


def formula_gradient(formula: Formula, call: Call, *upstream: Tensor | None) -> list[Tensor | None]:
    """The gradients that `call` needs, found by running its formula again on a tape."""
    if not any(call.needs):
        return [None] * len(call.inputs)
    return pull_back(lambda given: formula(*given, **call.attrs), call.inputs, call.needs, upstream)


def given_inputs(*tensors: Tensor | None) -> list[Tensor]:
    """An op's inputs, without the optional ones that were left out."""
    return [each for each in tensors if each is not None]


def attrs_if_set(**attrs: Any) -> dict[str, Any]:
    """An op's optional attributes, without those that are off."""
    return {name: value for name, value in attrs.items() if value}
