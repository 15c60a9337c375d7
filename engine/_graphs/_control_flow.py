"""Loops and branches. On values they are Python's own; in a graph each is one op."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from .. import _ops
from .._core import (
    BOOL,
    CPU,
    HOST,
    INT64,
    Array,
    Call,
    DTypeError,
    EagerTensor,
    Op,
    Packed,
    Shape,
    Structure,
    Tensor,
    TensorSpec,
    apply,
    as_tensor,
    backend_of,
    building,
    context,
    dispatch,
    flatten,
    flatten_like,
    from_host,
    graph_for,
    is_float,
    register_op,
    relax,
    to_host,
    unflatten,
)
from .._ops import GATHER, pull_back
from ._calls import require_repeatable, zeros_for
from ._graph import Graph
from ._node import Symbol
from ._subgraphs import Function
from ._tracing import Trace, trace


def _predicate(value: Any, what: str) -> Tensor:
    if value is None:
        raise ValueError(f"{what} is None, not a boolean scalar")
    if isinstance(value, Packed):
        raise NotImplementedError(
            f"{what} is on a parallel device, whose members could disagree; reduce it and unpack "
            "one component, or put the branch or loop in a Function"
        )
    found = as_tensor(value)
    if found.dtype != BOOL or found.spec.shape not in ((), None):
        raise ValueError(f"{what} is {found.spec}, not a boolean scalar")
    return found


def _truth(array: Array, device: str) -> bool:
    if array.shape:
        raise ValueError(f"a condition has shape {list(array.shape)}; it must be a scalar")
    return bool(to_host(array, device))


# A loop's inputs are its variables, the condition's captures, then the body's captures.
def _loop_inputs(inputs: Sequence[Any], cond: Function, body: Function) -> tuple[list[Any], ...]:
    count, split = len(body.outputs), len(cond.inputs)
    return list(inputs[:count]), list(inputs[count:split]), list(inputs[split:])


def _run_loop(
    *arrays: Array, cond: Function, body: Function, history: bool, device: str = CPU
) -> list[Array]:
    """The final values; with `history`, also each variable's values by iteration, and the count."""
    values, for_cond, for_body = _loop_inputs(arrays, cond, body)
    visited: list[list[Array]] = []
    while _truth(cond.run(values + for_cond, device)[0], device):
        if history:
            visited.append(values)
        values = body.run(values + for_body, device)
    if not history:
        return values
    stacks = []
    for index, final in enumerate(values):
        if any(step[index].shape != final.shape for step in visited):
            raise NotImplementedError(
                f"variable {index} of {body.name} changes shape, so the loop has no gradient; "
                "allocate it at its full size and fill it in with scatter"
            )
        stacks.append(_stack([step[index] for step in visited], final, device))
    return [*values, *stacks, from_host(np.array(len(visited), INT64), device)]


def _stack(arrays: list[Array], like: Array, device: str) -> Array:
    if not arrays:
        return backend_of(device).empty((0, *like.shape), like.dtype)
    if backend_of(device) is HOST:
        return np.array(arrays, like.dtype)
    with building(None):
        return _ops.stack([EagerTensor(array, device) for array in arrays])._storage()


def _loop_shapes(*_: Shape | None, cond: Function, body: Function, history: bool) -> list[Any]:
    shapes = [symbol.spec.shape for symbol in body.inputs[: len(body.outputs)]]
    stacks = [None if shape is None else (None, *shape) for shape in shapes]
    return [*shapes, *stacks, ()] if history else shapes


def _loop_dtypes(*_: Any, cond: Function, body: Function, history: bool) -> list[Any]:
    dtypes = [output.dtype for output in body.outputs]
    return [*dtypes, *dtypes, INT64] if history else dtypes


def _loop_gradient(call: Call, *upstream: Tensor | None) -> list[Tensor | None]:
    """A second loop, from the last iteration to the first, through the recorded variables."""
    cond, body, history = (call.attrs[name] for name in ("cond", "body", "history"))
    require_repeatable(cond, "the loop")
    require_repeatable(body, "the loop")
    variables, for_cond, captures = _loop_inputs(call.inputs, cond, body)
    count = len(variables)
    recorded = (
        call.outputs if history else apply(WHILE, *call.inputs, **{**call.attrs, "history": True})
    )
    stacks, by_stack = recorded[count:-1], upstream[count:-1] if history else [None] * count
    needs = [is_float(x.dtype) for x in variables] + list(call.needs[len(cond.inputs) :])

    def step(index: Tensor, carried: list[Any], totals: list[Any]) -> tuple[Any, ...]:
        index = index - 1
        inputs = [*(apply(GATHER, stack, index) for stack in stacks), *captures]
        found = _zeros_where_needed(pull_back(body.inline, inputs, needs, carried), inputs, needs)
        direct = [None if each is None else apply(GATHER, each, index) for each in by_stack]
        return index, _sums(found[:count], direct), _sums(totals, found[count:])

    carried = _zeros_where_needed(upstream[:count], call.outputs[:count], needs[:count])
    totals = _zeros_where_needed([None] * len(captures), captures, needs[count:])
    _, carried, totals = while_loop(
        lambda index, *_: index > 0, step, (recorded[-1], carried, totals)
    )
    return [*carried, *[None] * len(for_cond), *totals]


def _zeros_where_needed(
    gradients: Sequence[Tensor | None], values: Sequence[Tensor], needs: Sequence[bool]
) -> list[Tensor | None]:
    triples = zip(gradients, values, needs, strict=True)
    return [zeros_for([found], [value])[0] if needed else None for found, value, needed in triples]


def _sums(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    return [a if a is None or b is None else a + b for a, b in zip(first, second, strict=True)]


WHILE = register_op(
    Op(
        "while",
        _run_loop,
        _loop_shapes,
        _loop_dtypes,
        _loop_gradient,
        outputs=("*outputs",),
        multiple=True,
        any_rank=True,
        any_device=True,
    )
)


class _Loop:
    """The caller's condition and body, as functions of a flat list of variables."""

    def __init__(self, cond: Any, body: Any, init: Any, structure: Structure) -> None:
        for role, function in (("condition", cond), ("body", body)):
            if not callable(function):
                raise ValueError(f"the loop's {role} is {function!r}; give a function")
        self._cond, self._body, self._structure = cond, body, structure
        self._spread = isinstance(init, tuple | list) and _accepts(body, len(init))
        self._single = self._spread and len(init) == 1

    def _call(self, function: Callable[..., Any], values: Sequence[Tensor]) -> Any:
        state = unflatten(self._structure, values)
        return function(*state) if self._spread else function(state)

    def test(self, *values: Tensor) -> Tensor:
        return _predicate(self._call(self._cond, values), "the loop's condition")

    def advance(self, *values: Tensor) -> list[Tensor]:
        state = self._call(self._body, values)
        if self._single and not isinstance(state, tuple | list):
            state = (state,)
        found = flatten_like(self._structure, state, "the loop body's result")
        return [_next_value(new, old, path) for (path, new), old in zip(found, values, strict=True)]


def _accepts(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


def _next_value(new: Any, old: Tensor, path: str) -> Tensor:
    if new is None:
        raise ValueError(f"{path} is None; give a new value for every variable")
    if isinstance(new, Packed):
        raise ValueError(f"{path} is on a parallel device, so the variable must start there too")
    if isinstance(new, Symbol) and isinstance(old, Symbol) and new.graph is not old.graph:
        raise ValueError(f"{path} is {new.name}, straight from outside; wrap it in identity")
    value = _ops.astype(new, old.dtype) if _fits_as_number(new, old) else as_tensor(new)
    if value.dtype != old.dtype:
        raise DTypeError(f"{path} is {value.dtype}, but the variable is {old.dtype}")
    return value


def _fits_as_number(new: Any, old: Tensor) -> bool:
    return (type(new) is int and old.dtype != BOOL) or (type(new) is float and is_float(old.dtype))


def while_loop(
    cond: Callable[..., Any], body: Callable[..., Any], init: Any, *, name: str = "while"
) -> Any:
    """Replace the variables `init` with `body` of them for as long as `cond` of them holds.

    `init` is a tensor or a nest of them. If it is a tuple or list, the functions may take its
    items as separate arguments.
    """
    leaves, structure = flatten(init, unpack=True)
    if not leaves:
        raise ValueError("a loop needs at least one variable")
    if not name:
        raise ValueError("a loop needs a name")
    loop, values = _Loop(cond, body, init, structure), [as_tensor(leaf) for leaf in leaves]
    while (graph := graph_for(values)) is None:
        proceed = loop.test(*values)
        if (graph := graph_for([proceed])) is not None:
            break
        if not proceed:
            return unflatten(structure, values)
        values = loop.advance(*values)
    with building(graph, context.tapes), graph.transaction():
        return unflatten(structure, _add_loop(graph, loop, values, name))


def _add_loop(graph: Graph, loop: _Loop, values: list[Tensor], name: str) -> list[Tensor]:
    path = graph.unique_name(name)
    specs = [value.spec for value in values]
    while True:  # until the shapes cover what the body makes of them
        body = trace(loop.advance, specs, name=f"{path}/body", scope=f"{path}/body")
        pairs = zip(specs, body.function.outputs, strict=True)
        covering = [TensorSpec(old.dtype, relax(old.shape, new.spec.shape)) for old, new in pairs]
        if covering == specs:
            break
        specs = covering
    cond = trace(loop.test, specs, name=f"{path}/cond", scope=f"{path}/cond")
    attrs = {"cond": cond.function, "body": body.function, "history": False}
    inputs = [*values, *cond.captures, *body.captures]
    return dispatch(WHILE, inputs, attrs, path.removeprefix(graph.prefix))


# A branch's inputs are the predicate, the first function's captures, then the second's.
def _run_branch(
    predicate: Array, *arrays: Array, if_true: Function, if_false: Function, device: str = CPU
) -> list[Array]:
    split = len(if_true.inputs)
    if _truth(predicate, device):
        return if_true.run(arrays[:split], device)
    return if_false.run(arrays[split:], device)


def _branch_gradient(call: Call, *upstream: Tensor | None) -> list[Tensor | None]:
    (predicate, *inputs), needs = call.inputs, call.needs[1:]
    split = len(call.attrs["if_true"].inputs)

    def backward(function: Function, own: slice) -> list[Tensor | None]:
        require_repeatable(function, "the branch")
        found: list[Tensor | None] = [None] * len(inputs)
        found[own] = pull_back(function.inline, inputs[own], needs[own], upstream)
        return _zeros_where_needed(found, inputs, needs)

    if_true = partial(backward, call.attrs["if_true"], slice(split))
    if_false = partial(backward, call.attrs["if_false"], slice(split, None))
    return [None, *cond(predicate, if_true, if_false)]


COND = register_op(
    Op(
        "cond",
        _run_branch,
        shape=lambda *_, if_true, if_false: [
            relax(a.spec.shape, b.spec.shape)
            for a, b in zip(if_true.outputs, if_false.outputs, strict=True)
        ],
        dtype=lambda *_, if_true, if_false: [output.dtype for output in if_true.outputs],
        gradient=_branch_gradient,
        inputs=("predicate", "*inputs"),
        outputs=("*outputs",),
        multiple=True,
        any_rank=True,
        any_device=True,
    )
)


def cond(
    pred: Any,
    if_true: Callable[..., Any],
    if_false: Callable[..., Any],
    *operands: Any,
    name: str = "cond",
) -> Any:
    """`if_true(*operands)` or `if_false(*operands)`. Only the chosen one runs."""
    predicate = _predicate(pred, "the predicate")
    leaves, structure = flatten(operands)
    arguments = unflatten(structure, map(as_tensor, leaves))
    graph = graph_for([predicate])
    if graph is None or (isinstance(predicate, EagerTensor) and not isinstance(pred, Tensor)):
        result = (if_true if predicate else if_false)(*arguments)
        leaves, structure = flatten(result)
        return unflatten(structure, map(as_tensor, leaves))
    with building(graph, context.tapes), graph.transaction():
        path = graph.unique_name(name)

        def branch(function: Callable[[], Any], role: str) -> Trace:
            return trace(function, [], name=f"{path}/{role}", scope=f"{path}/{role}", replayed=True)

        first = branch(partial(if_true, *arguments), "if_true")
        second = branch(lambda: _matching(if_false(*arguments), first), "if_false")
        inputs = [predicate, *first.captures, *second.captures]
        attrs = {"if_true": first.function, "if_false": second.function}
        outputs = dispatch(COND, inputs, attrs, path.removeprefix(graph.prefix))
    return unflatten(first.structure, outputs)


def _matching(result: Any, other: Trace) -> list[Tensor]:
    """The leaves of the second branch's result, in the order and dtypes of the first's."""
    found = flatten_like(other.structure, result, "the result of if_false")
    leaves, _ = flatten(result, unpack=True)
    if len(leaves) != len(found) or any(x is None or isinstance(x, Packed) for _, x in found):
        raise ValueError("if_true and if_false must return results that are nested alike")
    values = [as_tensor(value) for _, value in found]
    for (path, _), value, expected in zip(found, values, other.function.outputs, strict=True):
        if value.dtype != expected.dtype:
            raise DTypeError(f"{path} is {value.dtype}, but if_true gives {expected.dtype}")
    return values
