"""Gradients of Python functions, whether they run at once or are being traced."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

from .. import _ops
from .._core import (
    DTypeError,
    Tensor,
    as_tensor,
    building,
    context,
    flatten,
    flatten_like,
    graph_for,
    is_float,
    unflatten,
)
from .._ops import record

Argnums = int | Sequence[int]


def _differentiate(
    function: Callable[..., Any],
    argnums: Argnums,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    seed: Callable[[Any], Sequence[tuple[Tensor, Tensor | None]]],
) -> tuple[Any, Any]:
    positions = [argnums] if isinstance(argnums, int) else list(argnums)
    if any(not -len(args) <= position < len(args) for position in positions):
        raise IndexError(f"argnums is {argnums}, but there are {len(args)} positional arguments")
    if len({position % len(args) for position in positions}) < len(positions):
        raise ValueError(f"argnums {argnums} names an argument twice")
    chosen = tuple(args[position] for position in positions)
    leaves, structure = flatten(chosen, unpack=True)
    inputs = [as_tensor(leaf) for leaf in leaves]
    needs = [is_float(x.dtype) for x in inputs]
    if inputs and not any(needs):
        raise DTypeError(f"only floats have gradients, not {inputs[0].dtype}; write 3.0 for 3")

    def body(given: list[Tensor]) -> Any:
        arguments = list(args)
        for position, value in zip(positions, unflatten(structure, given), strict=True):
            arguments[position] = value
        return function(*arguments, **kwargs)

    graph = graph_for(flatten((args, kwargs))[0])
    with nullcontext() if graph is None else building(graph, context.tapes):
        result, tape, sources = record(body, inputs, needs)
        found = iter(tape.backward(seed(result), sources))
        by_leaf = [next(found) if needed else None for needed in needs]
        gradients = unflatten(structure, _whole_members(chosen, by_leaf))
    return result, gradients[0] if isinstance(argnums, int) else gradients


def _whole_members(arguments: Any, gradients: Sequence[Tensor | None]) -> Iterator[Tensor | None]:
    """The gradients, with zeros for the members of a parallel tensor that alone have none."""
    remaining = iter(gradients)
    for leaf in flatten(arguments)[0]:
        own = [(part, next(remaining)) for part in flatten(leaf, unpack=True)[0]]
        used = any(gradient is not None for _, gradient in own)
        yield from (_ops.zeros_like(part) if used and g is None else g for part, g in own)


def value_and_grad(
    function: Callable[..., Any], argnums: Argnums = 0, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that gives `function`'s result and the gradient of the sum of that result.

    The gradient is nested like the argument that `argnums` names (a tuple, if it names several).
    It holds None for a tensor that the result does not depend on, or that is not of floats.
    With `has_aux`, `function` returns (result, anything), and only the first is differentiated.
    """

    def ones(result: Any) -> list[tuple[Tensor, Tensor]]:
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise ValueError("with has_aux, the function must return (result, anything)")
        leaves, _ = flatten(result[0] if has_aux else result, unpack=True)
        values = [as_tensor(leaf) for leaf in leaves]
        if not any(is_float(value.dtype) for value in values):
            raise DTypeError("the function returned no floats, so it has no gradient")
        return [(value, _ops.ones_like(value)) for value in values]

    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        return _differentiate(function, argnums, args, kwargs, ones)

    return differentiated


def grad(
    function: Callable[..., Any], argnums: Argnums = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `value_and_grad`, but it gives only the gradient, or (gradient, aux)."""
    both = value_and_grad(function, argnums, has_aux=has_aux)

    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        result, gradient = both(*args, **kwargs)
        return (gradient, result[1]) if has_aux else gradient

    return differentiated


def vjp(function: Callable[..., Any], args: Sequence[Any], upstream: Any) -> tuple[Any, Any]:
    """`function(*args)`, and each argument's gradient when the result's is `upstream`."""

    def seeds(result: Any) -> list[tuple[Tensor, Tensor | None]]:
        leaves, structure = flatten(result, unpack=True)
        given = flatten_like(structure, upstream, "upstream")
        values = map(as_tensor, leaves)
        return [(y, as_seed(seed, y, path)) for y, (path, seed) in zip(values, given, strict=True)]

    return _differentiate(function, range(len(args)), args, {}, seeds)


def as_seed(seed: Any, result: Tensor, what: str) -> Tensor | None:
    """A starting gradient in the dtype and shape of `result`."""
    if seed is None:
        return None
    try:
        return _ops.broadcast_like(_ops.astype(as_tensor(seed, result.dtype), result.dtype), result)
    except ValueError as error:
        raise ValueError(f"{what} does not fit its result, {result.spec}: {error}") from None
