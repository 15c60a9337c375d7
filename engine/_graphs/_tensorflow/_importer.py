"""Importing TensorFlow's frozen graphs, without TensorFlow."""

import graphlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from ..._core import Tensor, as_tensor, building, context
from ..._ops import IDENTITY_N
from .._control_flow import cond, while_loop
from .._graph import Graph
from .._node import CONSTANT, Node
from ._allowance import ExpansionError, allowance, allowing
from ._converters import CONVERTERS, OUTPUT_NAMES
from ._messages import Attrs, parse_graph_def, unsupported_type

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_BRANCHES = ("If", "StatelessIf")
_LOOPS = ("While", "StatelessWhile")
_SOURCES = ("Const", "Placeholder")
_MAX_NESTING = 48
# What ops' rules raise when an operand is not of the kind that they were written for.
_NONSENSE = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
_NONSENSE += (StopIteration,)


def import_graph_def(data: bytes) -> Graph:
    """The graph of a binary, frozen GraphDef. Its tensors keep their names, such as "x:0".

    Function calls are expanded, and requested devices are dropped.
    """
    graph_def = parse_graph_def(data)
    importer = _Importer({each.signature.name: each for each in graph_def.library.function})
    graph = Graph()
    with allowing(len(data)), building(graph):
        importer.check(graph_def.node)
        importer.convert(graph_def.node, {})
    return graph


class _Importer:
    def __init__(self, functions: dict[str, Any]) -> None:
        self._functions = functions
        self._unsupported: dict[str, list[str]] = defaultdict(list)  # node names, by op type
        self._sizes: dict[str, int] = {}

    def check(self, nodes: Iterable[Any]) -> None:
        """Refuse, before building anything, what is unsupported or too large."""
        size = self._survey(nodes, 0)
        if self._unsupported:
            listed = ", ".join(f"{op} (at {at[0]})" for op, at in sorted(self._unsupported.items()))
            raise NotImplementedError(f"this GraphDef uses ops that are not supported: {listed}")
        if size > allowance().max_ops:
            allowance().spend(ops=size)

    def _survey(self, nodes: Iterable[Any], depth: int) -> int:
        """Note the unsupported ops, and count all ops once calls are expanded."""
        size = 0
        for node in nodes:
            attrs = Attrs(node).raw
            callees = [each.func.name for each in attrs.values() if each.HasField("func")]
            if node.op in self._functions:
                callees.append(node.op)
            elif (
                node.op not in CONVERTERS and node.op not in _CALLS + _BRANCHES + _LOOPS + _SOURCES
            ):
                self._unsupported[node.op].append(node.name)
            elif "dtype" in attrs and (kind := unsupported_type(attrs["dtype"].type)):
                self._unsupported[f"{node.op} of {kind}"].append(node.name)
            size += 1 + sum(self._function_size(name, depth + 1) for name in callees)
        return size

    def _function_size(self, name: str, depth: int) -> int:
        if name not in self._functions:
            raise ValueError(f"this GraphDef calls {name}, which its library lacks")
        if depth > _MAX_NESTING:
            raise ValueError(f"{name} calls itself, or is nested more than {_MAX_NESTING} deep")
        if name not in self._sizes:
            self._sizes[name] = self._survey(self._functions[name].node_def, depth)
        return self._sizes[name]

    def convert(self, nodes: Iterable[Any], arguments: dict[str, Tensor]) -> "_Scope":
        """Add the nodes to the current graph, in its current name scope."""
        scope = _Scope(nodes, arguments, self._functions)
        graph = context.graph
        assert graph is not None
        for node in scope.ordered():
            before, name_bytes = graph.node_count, len(graph.prefix) + len(node.name)
            try:
                scope.add(node, self._convert_node(graph, node, scope))
                # A call's ops have paid for themselves.
                added = 1 if self._is_call(node.op) else graph.node_count - before
                allowance().spend(ops=added + len(node.input) // 8, size=added * name_bytes)
            except ExpansionError:
                raise
            except (NotImplementedError, *_NONSENSE) as cause:
                kind = NotImplementedError if isinstance(cause, NotImplementedError) else ValueError
                raise kind(f"cannot import {node.name} ({node.op}): {cause}") from cause
        return scope

    def _is_call(self, op: str) -> bool:
        return op in self._functions or op in _CALLS

    def _convert_node(self, graph: Graph, node: Any, scope: "_Scope") -> Node:
        attrs = Attrs(node)
        if node.op == "Placeholder":
            return graph.placeholder(attrs["dtype"], attrs.get("shape"), name=node.name).node
        if node.op == "Const":
            return graph.add_op(CONSTANT, attrs={"value": attrs["value"]}, name=node.name)
        inputs = [scope.tensor(name) for name in node.input if not name.startswith("^")]
        with graph.scope(f"{node.name}/_"):
            results = self._results(node.op, attrs, inputs)
            listed = results if isinstance(results, list | tuple) else [results]
            outputs = [graph.capture(as_tensor(result)) for result in listed]
        # One op carries the node's name and all of its outputs, whatever they took to compute.
        return graph.add_op(
            IDENTITY_N, outputs, name=node.name, control_inputs=scope.controls(node)
        )

    def _results(self, op: str, attrs: Attrs, inputs: list[Tensor]) -> Any:
        if self._is_call(op):
            return self._call(attrs["f"] if op in _CALLS else op, *inputs)
        if op in _BRANCHES:
            branches = [partial(self._call, attrs[name]) for name in ("then_branch", "else_branch")]
            return cond(inputs[0].astype(bool), branches[0], branches[1], *inputs[1:])
        if op in _LOOPS:
            return while_loop(
                lambda *values: self._call(attrs["cond"], *values)[0].astype(bool),
                partial(self._call, attrs["body"]),
                inputs,
            )
        return CONVERTERS[op](attrs, *inputs)

    def _call(self, name: str, *inputs: Tensor) -> list[Tensor]:
        function = self._functions[name]
        parameters = [each.name for each in function.signature.input_arg]
        if len(parameters) != len(inputs):
            raise ValueError(f"{name} takes {len(parameters)} inputs, not {len(inputs)}")
        graph = context.graph
        assert graph is not None
        allowance().spend(ops=1 + len(function.ret) // 8, size=function.ByteSize())
        with graph.scope(name):
            scope = self.convert(function.node_def, dict(zip(parameters, inputs, strict=True)))
        returns = {entry.key: entry.value for entry in function.ret}
        names = [returns.get(each.name, each.name) for each in function.signature.output_arg]
        return [scope.tensor(each) for each in names]


class _Scope:
    """The nodes of a graph or of one call, and what they have become."""

    def __init__(
        self, nodes: Iterable[Any], arguments: dict[str, Tensor], functions: dict[str, Any]
    ) -> None:
        self._arguments = arguments
        self._functions = functions
        self._definitions: dict[str, Any] = {}
        self._converted: dict[str, Node] = {}
        for node in nodes:
            if self._definitions.setdefault(node.name, node) is not node:
                raise ValueError(f"this GraphDef has two nodes named {node.name}")

    def ordered(self) -> Sequence[Any]:
        sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
        for name, node in self._definitions.items():
            given = [each for each in node.input if each not in self._arguments]
            sources = [each.removeprefix("^").partition(":")[0] for each in given]
            sorter.add(name, *(each for each in sources if each in self._definitions))
        try:
            return [self._definitions[name] for name in sorter.static_order()]
        except graphlib.CycleError as cause:
            raise ValueError(f"this GraphDef has a cycle through {cause.args[1][0]}") from None

    def add(self, definition: Any, node: Node) -> None:
        self._converted[definition.name] = node

    def controls(self, definition: Any) -> list[Node]:
        names = [name[1:] for name in definition.input if name.startswith("^")]
        return [self._converted[name] for name in names if name in self._converted]

    def tensor(self, reference: str) -> Tensor:
        """A reference is "node" or "node:1"; in a function, "argument" or "node:output:1"."""
        if reference in self._arguments:
            return self._arguments[reference]
        name, *parts = reference.split(":")
        if name not in self._converted:
            raise ValueError(f"no node gives its input {reference}")
        index = int(parts[-1]) if parts else 0
        op = self._definitions[name].op
        if len(parts) == 2 and op in OUTPUT_NAMES:
            if parts[0] not in OUTPUT_NAMES[op]:
                raise NotImplementedError(f"the output {reference} is not supported")
            index += OUTPUT_NAMES[op].index(parts[0])
        elif len(parts) == 2 and (callee := self._functions.get(op)):
            index += [each.name for each in callee.signature.output_arg].index(parts[0])
        return self._converted[name].output(index)
