"""A linear layer with a low-rank adapter, in few ops. A training step has hundreds of these, and
dispatching each one's products apart takes Python longer than the adapter's arithmetic."""

import math
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ..._core import CPU, Call, Op, Shape, Tensor, apply, graph_for
from .._formulas import evaluate_formula, formula_gradient, widest_float
from ._linear import LINEAR, linear, linear_call, plain_weight

_FEWEST_ROWS = 17  # with fewer, the weights are streamed, and their kernel adds no adapter


def _with_narrow(attrs: dict[str, Any]) -> dict[str, Any]:
    return attrs | {"extras": (*attrs["extras"], "narrow", "up")}


@lru_cache(maxsize=64)
def _shapes(*shapes: Shape, factor: float, **attrs: Any) -> list[Shape]:
    x, *others, down, up = shapes
    narrow = LINEAR.shape(x, down, transposed=True, extras=())
    return [LINEAR.shape(x, *others, narrow, up, **_with_narrow(attrs)), narrow]


def _reference(x: np.ndarray, *others: np.ndarray, factor: float, **attrs: Any) -> list[np.ndarray]:
    narrow = LINEAR.reference(x, others[-2], transposed=True, extras=(), scale=factor)
    return [LINEAR.reference(x, *others[:-2], narrow, others[-1], **_with_narrow(attrs)), narrow]


def _gradient(call: Call, upstream: Tensor, of_narrow: Tensor | None) -> list[Tensor | None]:
    *plain, down, up = call.inputs
    (x, *_), attrs, narrow = plain, dict(call.attrs), call.outputs[1]
    factor = attrs.pop("factor")
    if upstream is None or of_narrow is not None:  # as only a gradient's gradient asks

        def formula(x: Tensor, *others: Tensor, **_: Any) -> list[Tensor]:
            narrow = linear(x, others[-2], scale=factor)
            inputs = x, *others[:-2], narrow, others[-1]
            return [apply(LINEAR, *inputs, **_with_narrow(attrs)), narrow]

        return formula_gradient(formula, call, upstream, of_narrow)
    pull, *of_adapter = apply(ADAPTER_GRADIENTS, x, upstream, narrow, up, factor=factor)
    assert LINEAR.gradient
    gradients = [*LINEAR.gradient(Call(plain, (), attrs, [False, *call.needs[1:-2]]), upstream)]
    if call.needs[0]:
        options = {"scale": attrs["scale"], "reduced": attrs.get("reduced", False)}
        gradients[0] = linear(
            upstream,
            plain_weight(plain, attrs),
            transposed=not attrs["transposed"],
            low_rank=(pull, down.T),
            **options,
        )
    return gradients + of_adapter


def _adapter_gradients(
    x: Tensor, upstream: Tensor, narrow: Tensor, up: Tensor, *, factor: float
) -> list[Tensor]:
    """Those of `x @ down.T`, of `down` and of `up`."""
    pull = linear(upstream, up, transposed=False, scale=factor)

    def over_rows(left: Tensor, right: Tensor) -> Tensor:
        left, right = (it.reshape(_rows(x), it.shape[-1]) for it in (left, right))
        return linear(left.T, right, transposed=False)

    return [pull, over_rows(pull, x), over_rows(upstream, narrow)]


# Neither is registered, since no graph holds them.
ADAPTED_LINEAR = Op(
    "adapted_linear",
    _reference,
    _shapes,
    lambda *dtypes, **attrs: [LINEAR.dtype(*dtypes, **attrs)] * 2,
    gradient=_gradient,
    multiple=True,
)
ADAPTER_GRADIENTS = Op(
    "adapter_gradients",
    partial(evaluate_formula, _adapter_gradients),
    lambda x, upstream, narrow, up, **_: [narrow, (up[1], x[-1]), up],
    lambda *dtypes, **_: [widest_float(*dtypes)] * 3,
    gradient=partial(formula_gradient, _adapter_gradients),
    multiple=True,
)


def adapted_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    adapter: tuple[Tensor, Tensor, float],
    **options: Any,
) -> Tensor:
    """`linear`, plus `factor * x @ down.T @ up.T` for an `adapter` of (down, up, factor)."""
    down, up, factor = adapter
    if graph_for([x, down, up]) is not None or x.device != CPU or _rows(x) < _FEWEST_ROWS:
        return linear(x, weight, bias, low_rank=(linear(x, down, scale=factor), up), **options)
    inputs, attrs = linear_call(x, weight, bias, **options)
    return apply(ADAPTED_LINEAR, *inputs, down, up, factor=float(factor), **attrs)[0]


def _rows(x: Tensor) -> int:
    return math.prod(x.shape[:-1])
