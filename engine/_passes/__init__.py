"""Passes over a function that is about to be planned."""

from .._function import Function
from .._graph import ancestors
from .._plan import Plan


def plan_optimized(function: Function) -> Plan:
    graph = function.graph
    roots = [node for node in graph.nodes if node.stateful]
    live = ancestors(roots + [each.node for each in (*function.inputs, *function.outputs)])
    graph.remove([node for node in graph.nodes if node not in live])
    return Plan(function)
