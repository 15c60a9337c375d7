"""Functions whose gradient is given by hand."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from .._core import (
    Call,
    Op,
    Tensor,
    as_tensor,
    building,
    context,
    dispatch,
    flatten,
    flatten_like,
    graph_for,
    register_op,
    unflatten,
)
from .._graphs import Function, name_of, trace, zeros_for
from .._ops import Tape

# A graph records each rule when it records the function. A rule that calls the function again
# would go on for ever, so rules are followed to this order of derivative.
_MAX_ORDER = 4
_order = ContextVar("order", default=0)


def _gradient(call: Call, *upstream: Tensor | None) -> list[Tensor | None]:
    backward, count = call.attrs["backward"], call.attrs["count"]
    if backward is None:
        raise NotImplementedError(f"a graph follows custom gradients only to order {_MAX_ORDER}")
    seeds = zeros_for(upstream, call.outputs)
    if isinstance(backward, Function):
        given = call.attrs["given"]
        results = iter(backward.inline([*seeds, *call.inputs[count + len(given) :]]))
        gradients = [next(results) if present else None for present in given]
    else:
        gradients = backward(*seeds)
    return [*[None] * count, *gradients, *[None] * (len(call.inputs) - count - len(gradients))]


# Its inputs are the function's results, which it passes on, then its arguments, then whatever
# else the rule reads.
CUSTOM_GRADIENT = register_op(
    Op(
        "custom_gradient",
        lambda *arrays, count, **_: arrays[:count],
        shape=lambda *shapes, count, **_: shapes[:count],
        dtype=lambda *dtypes, count, **_: dtypes[:count],
        gradient=_gradient,
        outputs=("*outputs",),
        multiple=True,
        view=True,
        any_rank=True,
        any_device=True,
    )
)


def custom_gradient(function: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """A decorator for a function that returns (result, rule), to give `result` that gradient.

    `rule(upstream)` gets a gradient nested like the result. It returns the gradient of the one
    positional argument, or a tuple with one for each. Keyword arguments have no gradient.
    """
    name = name_of(function)

    @functools.wraps(function, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = flatten(args, unpack=True)
        inputs = [as_tensor(leaf) for leaf in leaves]
        marks = [len(tape.entries) for tape in context.tapes]
        returned = function(*unflatten(structure, inputs), **kwargs)
        if not (isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])):
            raise ValueError(f"{name} must return (result, rule) to have a custom gradient")
        results, result_structure = flatten(returned[0], unpack=True)
        outputs = [as_tensor(result) for result in results]
        for tape, mark in zip(context.tapes, marks, strict=True):
            _refuse_hidden_inputs(name, tape, mark, inputs)

        def backward(*upstream: Tensor) -> list[Tensor | None]:
            gradients = returned[1](unflatten(result_structure, upstream))
            if len(args) == 1 and (
                isinstance(args[0], tuple | list) or type(gradients) is not tuple
            ):
                gradients = (gradients,)
            found = flatten_like(structure, gradients, f"the gradient of {name}")
            pairs = zip(found, inputs, strict=True)
            return [None if g is None else as_tensor(g, x.dtype) for (_, g), x in pairs]

        return unflatten(result_structure, _attach(name, backward, inputs, outputs))

    return wrapped


def _attach(
    name: str, backward: Callable[..., Any], inputs: list[Tensor], outputs: list[Tensor]
) -> list[Tensor]:
    attrs: dict[str, Any] = {"count": len(outputs), "backward": backward}
    if (graph := graph_for([*inputs, *outputs])) is None:
        return dispatch(CUSTOM_GRADIENT, [*outputs, *inputs], attrs)
    if _order.get() >= _MAX_ORDER:
        return dispatch(CUSTOM_GRADIENT, [*outputs, *inputs], {**attrs, "backward": None})
    token = _order.set(_order.get() + 1)
    try:
        with building(graph):
            rule = trace(backward, [output.spec for output in outputs], name=f"{name}_gradient")
    finally:
        _order.reset(token)
    positions = unflatten(rule.structure, rule.function.outputs)
    attrs.update(backward=rule.function, given=tuple(each is not None for each in positions))
    return dispatch(CUSTOM_GRADIENT, [*outputs, *inputs, *rule.captures], attrs)


def _refuse_hidden_inputs(name: str, tape: Tape, mark: int, inputs: Sequence[Tensor]) -> None:
    """The rule cannot give a gradient to a tensor that the function only closes over."""
    known = set(inputs)
    for entry in tape.entries[mark:]:
        if any(source in tape.tracked and source not in known for source in entry.inputs):
            raise ValueError(
                f"{name} closes over a tensor that is being differentiated; "
                "pass it as a positional argument, so that the rule can give its gradient"
            )
        known.update(entry.outputs)
