"""From a function to a plan: fix its shapes, expand its calls, optimize, partition and schedule."""

from collections.abc import Sequence

from .._core import CPU, Array, Tensor, TensorSpec, bind_methods, building, copy_array, sharpen
from .._graphs import EXTERNAL, Function, Graph, Node, Symbol
from .._ops import IDENTITY
from ._partition import partition
from ._plan import Plan

_MAX_PLANS = 16  # for each function


def instantiate(
    function: Function,
    arguments: Sequence[TensorSpec | Tensor],
    devices: Sequence[str],
    *,
    optimize: bool = True,
) -> Plan:
    """A plan whose inputs are the specs among `arguments`, on `devices`; tensors are bound."""
    instance = specialize(function, arguments, devices)
    with building(None):
        if optimize:
            from ._passes import plan_optimized

            return plan_optimized(instance)
        partition(instance.graph)
        return Plan(instance)


def specialize(
    function: Function, arguments: Sequence[TensorSpec | Tensor], devices: Sequence[str]
) -> Function:
    """A copy of `function` for these arguments, with its calls expanded."""
    function.check_arguments([a.spec if isinstance(a, Tensor) else a for a in arguments])
    graph = Graph()
    inputs: list[Symbol] = []
    values: list[Symbol] = []
    with building(None):
        for parameter, argument in zip(function.inputs, arguments, strict=True):
            name = parameter.node.name
            if isinstance(argument, Tensor):
                values += graph.add_op(EXTERNAL, attrs={"value": argument}, name=name).outputs
            else:
                device = devices[len(inputs)]
                inputs.append(graph.add_input(argument, name=name, device=_request(device)))
                values.append(inputs[-1])
        return Function(function.name, graph, inputs, _expand(graph, function, values, "", ""))


def _request(device: str) -> str:
    return "" if device == CPU else device


def _expand(
    graph: Graph, function: Function, arguments: Sequence[Symbol], prefix: str, device: str
) -> list[Symbol]:
    """Copy the body, inferring shapes afresh. Its order stands in for its control edges.

    `device` was requested for the call, and serves the ops that request none.
    """
    values = dict(zip(function.inputs, arguments, strict=True))
    for parameter, value in values.items():
        if (wanted := parameter.node.device) and wanted != value.device:
            (values[parameter],) = graph.add_op(IDENTITY, [value], device=wanted).outputs
    for node in function.body:
        inputs = [values[source] for source in node.inputs]
        name, requested = prefix + node.name, node.device or device
        if name in graph:
            name = graph.unique_name(name)
        if node.type == "call":
            node.attrs["function"].check_arguments([source.spec for source in inputs])
            outputs = _expand(graph, node.attrs["function"], inputs, f"{name}/", requested)
        else:
            outputs = graph.add_op(node.op, inputs, node.attrs, name=name, device=requested).outputs
        _check_declared_shapes(node, outputs)
        values.update(zip(node.outputs, outputs, strict=True))
    return [values[output] for output in function.outputs]


def _check_declared_shapes(node: Node, outputs: Sequence[Symbol]) -> None:
    for declared, output in zip(node.outputs, outputs, strict=True):
        if declared.spec != output.spec:
            try:
                output.spec = TensorSpec(
                    output.dtype, sharpen(declared.spec.shape, output.spec.shape)
                )
            except ValueError as error:
                raise ValueError(
                    f"{declared.name} cannot have its declared shape: {error}"
                ) from None


def _run_function(self: Function, arrays: Sequence[Array], device: str = CPU) -> list[Array]:
    key = (device, *[(array.dtype, array.shape) for array in arrays])
    if (plan := self._plans.get(key)) is None:
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
        specs = [TensorSpec(array.dtype, array.shape) for array in arrays]
        plan = self._plans[key] = instantiate(self, specs, [device] * len(specs))
    return [
        array if origin == device else copy_array(array, origin, device)
        for array, origin in zip(plan.run(arrays), plan.output_devices, strict=True)
    ]


bind_methods(Function, run=_run_function)
