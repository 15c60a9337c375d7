"""Graphs as text to read, and as Graphviz source."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .._core import Tensor, TensorSpec
from ._graph import Graph
from ._node import PLACEHOLDER, Node, Symbol
from ._subgraphs import Function

_MAX_SHOWN_ELEMENTS = 8


def format_graph(graph: Graph) -> str:
    return "\n".join(map(_printable, _lines(graph.ordered(), "", set())))


def format_function(function: Function) -> str:
    return "\n".join(map(_printable, _function_lines(function, "", set())))


def _printable(line: str) -> str:
    """Names come from files, and must not carry a terminal's control codes."""
    return line if line.isprintable() else "".join(repr(character)[1:-1] for character in line)


def _function_lines(function: Function, indent: str, shown: set[Function]) -> Iterator[str]:
    parameters = ", ".join(f"{_short(each)}: {each.spec}" for each in function.inputs)
    yield f"{indent}function {function.name}({parameters}):"
    yield from _lines(function.body, indent + "  ", shown)
    yield f"{indent}  return {', '.join(map(_short, function.outputs))}".rstrip()


def _lines(nodes: Iterable[Node], indent: str, shown: set[Function]) -> Iterator[str]:
    for node in nodes:
        arguments = ", ".join([*map(_short, node.inputs), *_attributes(node)])
        specs = ", ".join(str(output.spec) for output in node.outputs) or "()"
        line = f"{indent}{node.name}: {specs} = {node.type}({arguments})"
        if node.device:
            line += f" on {node.device}"
        if node.control_inputs:
            line += f" after {', '.join(first.name for first in node.control_inputs)}"
        yield line
        for function in node.functions():
            if function not in shown:
                shown.add(function)
                yield from _function_lines(function, indent + "  ", shown)


def _short(symbol: Symbol) -> str:
    return symbol.node.name if len(symbol.node.outputs) == 1 else symbol.name


def _attributes(node: Node) -> list[str]:
    attrs = {} if node.op is PLACEHOLDER else node.attrs
    return [f"{key}={_format_value(value)}" for key, value in attrs.items()]


def _format_value(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.size <= _MAX_SHOWN_ELEMENTS:
        return " ".join(np.array2string(value, separator=", ").split())
    if isinstance(value, np.ndarray | Tensor):
        return f"<{getattr(value, 'name', 'array')} {TensorSpec(value.dtype, value.shape)}>"
    if isinstance(value, Function | np.dtype):
        return value.name
    return repr(value)


def format_dot(graph: Graph) -> str:
    """Data edges are solid and carry their specs, control edges are dashed, functions are boxed."""
    lines = ["digraph {", "  node [shape=box, style=rounded];"]
    _add_dot(graph, lines, {}, itertools.count())
    return "\n".join([*lines, "}"])


def _add_dot(graph: Graph, lines: list[str], ids: dict[Node, str], numbers: Iterator[int]) -> None:
    for node in graph.ordered():
        own = ids[node] = f"n{next(numbers)}"
        label = _quote(node.name, f"{node.type} on {node.device}" if node.device else node.type)
        lines.append(f"  {own} [label={label}];")
        for source in node.inputs:
            lines.append(f"  {ids[source.node]} -> {own} [label={_quote(str(source.spec))}];")
        lines.extend(f"  {ids[first]} -> {own} [style=dashed];" for first in node.control_inputs)
        for function in node.functions():
            if not (nodes := function.graph.nodes):
                continue
            if nodes[0] not in ids:
                lines += [
                    f"  subgraph cluster_{next(numbers)} {{",
                    f"  label={_quote(function.name)};",
                ]
                _add_dot(function.graph, lines, ids, numbers)
                lines.append("  }")
            lines.append(f"  {own} -> {ids[nodes[0]]} [style=dotted, arrowhead=none];")


def _quote(*lines: str) -> str:
    escaped = (_printable(line).replace("\\", "\\\\").replace('"', '\\"') for line in lines)
    return '"' + "\\n".join(escaped) + '"'
