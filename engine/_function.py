"""A function: a graph with named inputs and outputs, which is called like an op."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ._backend import Array
from ._devices import CPU, copy_array
from ._dispatch import dispatch
from ._graph import Graph
from ._node import CONSTANT, EXTERNAL, Node, Subgraph, Symbol
from ._shapes import TensorSpec, is_compatible
from ._tensor import Literal, Tensor

if TYPE_CHECKING:
    from ._plan import Plan

_MAX_PLANS = 16


class Function(Subgraph):
    """A graph of its own, with inputs and outputs. Make one with `Function.from_graph`."""

    def __init__(
        self,
        name: str,
        graph: Graph,
        inputs: Sequence[Symbol],
        outputs: Sequence[Symbol],
        *,
        output_names: Sequence[str] | None = None,
        description: str = "",
        attrs: dict[str, Any] | None = None,
    ) -> None:
        self.name = name
        self.graph = graph
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        self.output_names = tuple(output_names or (f"output{n}" for n in range(len(outputs))))
        self.description = description
        self.attrs = dict(attrs or {})  # the caller's own notes, saved with the function
        self._plans: dict[tuple[Any, ...], Plan] = {}

    @staticmethod
    def from_graph(
        graph: Graph,
        name: str,
        inputs: Sequence[Symbol | str],
        outputs: Sequence[Symbol | str],
        *,
        body: Iterable[Node] | None = None,
        output_names: Sequence[str] | None = None,
        description: str = "",
        attrs: dict[str, Any] | None = None,
        append_hash: bool = False,
    ) -> Function:
        """Cut a function out of `graph`. The body defaults to every op but the inputs."""
        from ._copying import cut_function

        function = cut_function(graph, name, inputs, outputs, body, output_names)
        function.description, function.attrs = description, dict(attrs or {})
        if append_hash:
            import xxhash

            function.name += f"_{xxhash.xxh3_64_hexdigest(function.to_bytes())}"
        return function

    @staticmethod
    def from_bytes(data: bytes) -> Function:
        from ._saving import function_from_bytes

        return function_from_bytes(data)

    def to_bytes(self) -> bytes:
        from ._saving import function_to_bytes

        return function_to_bytes(self)

    @cached_property
    def stateful(self) -> bool:
        """Whether a call has effects, or may give other results for the same arguments."""
        return any(node.stateful for node in self.graph.nodes)

    @cached_property
    def writes(self) -> bool:
        return any(node.written_inputs() for node in self.graph.nodes)

    @cached_property
    def body(self) -> list[Node]:
        """The ops but the inputs, in the order in which they run."""
        inputs = {symbol.node for symbol in self.inputs}
        return [node for node in self.graph.ordered() if node not in inputs]

    def __call__(self, *arguments: Any) -> Any:
        """Call it as one op. One output is returned as a tensor, any other number as a tuple."""
        from ._calls import call_function

        outputs = call_function(self, arguments)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(str(s.spec) for s in x) for x in (self.inputs, self.outputs))
        return f"<Function {self.name}({inputs}) -> ({outputs})>"

    def __str__(self) -> str:
        from ._printing import format_function

        return format_function(self)

    def check_arguments(self, specs: Sequence[TensorSpec]) -> None:
        if len(specs) != len(self.inputs):
            raise ValueError(f"{self.name} takes {len(self.inputs)} inputs, not {len(specs)}")
        for symbol, spec in zip(self.inputs, specs, strict=True):
            if spec.dtype != symbol.dtype or not is_compatible(spec.shape, symbol.spec.shape):
                raise ValueError(
                    f"input {symbol.node.name} of {self.name} is {symbol.spec}, but got {spec}"
                )

    def inline(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        """Call the body's ops one by one, so that the current graph and tapes see each."""
        values: dict[Symbol, Tensor] = dict(zip(self.inputs, arguments, strict=True))
        last_reader = {source: node for node in self.body for source in node.inputs}
        for output in self.outputs:
            last_reader.pop(output, None)
        for node in self.body:
            if node.op is CONSTANT:
                results = [Literal(node.attrs["value"])]
            elif node.op is EXTERNAL:
                results = [node.attrs["value"]]
            else:
                inputs = [values[each] for each in node.inputs]
                results = dispatch(node.op, inputs, node.attrs, device=node.device)
            values.update(zip(node.outputs, results, strict=True))
            for source in node.inputs:
                if last_reader.get(source) is node:
                    values.pop(source, None)
        return [values[output] for output in self.outputs]

    def run(self, arrays: Sequence[Array], device: str = CPU) -> list[Array]:
        """The outputs for these inputs, all on `device`, from a plan kept for their shapes."""
        key = (device, *[(array.dtype, array.shape) for array in arrays])
        if (plan := self._plans.get(key)) is None:
            from ._instantiation import instantiate

            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            specs = [TensorSpec(array.dtype, array.shape) for array in arrays]
            plan = self._plans[key] = instantiate(self, specs, [device] * len(specs))
        return [
            array if origin == device else copy_array(array, origin, device)
            for array, origin in zip(plan.run(arrays), plan.output_devices, strict=True)
        ]
