"""Passes over a function that is about to be planned: plug-ins, then the built-in ones."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack

from ..._core import device_type
from ..._graphs import PLACEHOLDER, Function, Graph, Symbol, ancestors, copy_function
from .._partition import partition
from .._plan import Plan
from ._folding import fold_constants
from ._fusion import fuse_elementwise
from ._plugins import PassRequest, check_pass_names, create_optimizers, registered_passes
from ._sharing import merge_duplicates, prune

_BUILT_IN = (
    ("pruning", prune),
    ("constant_folding", fold_constants),
    ("common_subexpressions", merge_duplicates),
    ("pruning", prune),
    ("fusion", fuse_elementwise),
)


def plan_optimized(function: Function) -> Plan:
    """A plan for `function`, whose graph is ours to change."""
    function, disabled = _optimize(function, (), ())
    return Plan(function, reuse_buffers="buffer_reuse" not in disabled)


def optimize_graph(
    graph: Graph,
    fetches: Sequence[Symbol | str],
    *,
    preserve: Sequence[str] = (),
    disable: Collection[str] = (),
) -> Graph:
    """A copy of what `fetches` need, after the passes. They and `preserve` keep their names.

    The copy is for running. Take gradients first, because the passes drop custom gradients.
    """
    check_pass_names(disable)
    outputs = [graph.tensor(fetch) for fetch in fetches]
    nodes = ancestors([*(output.node for output in outputs), *(graph[name] for name in preserve)])
    inputs = [node.outputs[0] for node in graph.ordered(nodes) if node.op is PLACEHOLDER]
    function = copy_function(graph, "graph", inputs, outputs, nodes - {x.node for x in inputs})
    function.graph.library.update(graph.library)
    return _optimize(function, preserve, disable)[0].graph


def _optimize(
    function: Function, preserve: Sequence[str], disable: Collection[str]
) -> tuple[Function, set[str]]:
    graph, ends = function.graph, (*function.inputs, *function.outputs)
    request = PassRequest(
        function_name=function.name,
        feeds=tuple(symbol.name for symbol in function.inputs),
        fetches=tuple(symbol.name for symbol in function.outputs),
        preserve=frozenset([*preserve, *(symbol.node.name for symbol in ends)]),
    )
    expected = {symbol.name: symbol.spec for symbol in ends}
    fed_on = {symbol.name: symbol.node.device for symbol in function.inputs}
    kinds = sorted({device_type(node.place()) for node in graph.ordered()})
    with ExitStack() as stack:
        optimizers = [stack.enter_context(each) for each in create_optimizers(kinds)]
        disabled = {*disable, *(name for each in optimizers for name in each.plugin.disable)}
        # Added passes go first, so that they see the ops as written rather than fused.
        for run in [*registered_passes(), *(each.optimize for each in optimizers)]:
            graph = request.checked(run(graph, request), expected)
        for name, device in fed_on.items():  # a pass cannot change where the arguments lie
            graph[name].node.device = device
        partition(graph)
        kept = {graph[name] for name in request.preserve}
        for name, run in _BUILT_IN:
            if name not in disabled:
                run(graph, kept)
    inputs, outputs = ([graph[name] for name in each] for each in (request.feeds, request.fetches))
    return Function(function.name, graph, inputs, outputs), disabled
