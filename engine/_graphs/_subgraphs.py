"""Functions, which are graphs that are called like ops, and a graph's library of them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from .._core import CPU, Array, Literal, NotFoundError, Tensor, TensorSpec, dispatch, is_compatible
from ._node import CONSTANT, EXTERNAL, Node, Subgraph, Symbol

if TYPE_CHECKING:
    from ._graph import Graph


class Function(Subgraph):
    """A graph of its own, with inputs and outputs, which is called like an op.

    Make one with `Function.from_graph`. Tracing makes them too: for `function`, and for the
    bodies of loops and branches.
    """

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
        self._plans: dict[Hashable, Any] = {}  # those that `run` has made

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

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(str(s.spec) for s in x) for x in (self.inputs, self.outputs))
        return f"<Function {self.name}({inputs}) -> ({outputs})>"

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

    # The rest need tools that are built on Function. `_methods.py` binds all but `run`, which
    # the compiler binds.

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
        raise NotImplementedError

    @staticmethod
    def from_bytes(data: bytes) -> Function: ...
    def to_bytes(self) -> bytes: ...
    def __str__(self) -> str: ...

    def __call__(self, *arguments: Any) -> Any:
        """Call it as one op. One output is returned as a tensor, any other number as a tuple."""
        raise NotImplementedError

    def run(self, arrays: Sequence[Array], device: str = CPU) -> list[Array]:
        """The outputs for these inputs, all on `device`, from a plan kept for their shapes."""
        raise NotImplementedError


class Library:
    """The functions that a graph knows by name."""

    def __init__(self) -> None:
        self._functions: dict[str, Function] = {}
        self._gradients: dict[str, str] = {}

    @property
    def names(self) -> list[str]:
        return sorted(self._functions)

    @property
    def gradients(self) -> list[tuple[str, str]]:
        """(function, gradient) pairs of names."""
        return sorted(self._gradients.items())

    def __contains__(self, name: str) -> bool:
        return name in self._functions

    def __getitem__(self, name: str) -> Function:
        if name not in self._functions:
            raise NotFoundError(f"the library has no function {name!r}; it has {self.names}")
        return self._functions[name]

    def gradient_of(self, function: Function) -> Function | None:
        name = function.name
        if name in self._gradients and _same(self._functions[name], function):
            return self._functions[self._gradients[name]]
        return None

    def add(self, function: Function, *, gradient: Function | None = None) -> None:
        """Add `function`, and link `gradient` to it.

        A gradient takes the function's inputs, then one upstream gradient per output, and gives
        one gradient per input.
        """
        self._check(function, gradient)
        self._functions.setdefault(function.name, function)
        if gradient is not None:
            self._functions.setdefault(gradient.name, gradient)
            self._gradients[function.name] = gradient.name

    def update(self, other: Library) -> None:
        """Add all of `other`'s functions and links or, if one conflicts, none."""
        entries = [(each, other.gradient_of(each)) for each in other._functions.values()]
        for function, gradient in entries:
            self._check(function, gradient)
        for function, gradient in entries:
            self.add(function, gradient=gradient)

    def _check(self, function: Function, gradient: Function | None) -> None:
        added: dict[str, Function] = {}
        for each in [function] if gradient is None else [function, gradient]:
            if not _same(self._functions.get(each.name) or added.setdefault(each.name, each), each):
                raise ValueError(
                    f"the library already has a different function named {each.name!r}; rename one"
                )
        if gradient is not None:
            linked = self._gradients.get(function.name, gradient.name)
            if linked != gradient.name:
                raise ValueError(
                    f"cannot make {gradient.name!r} the gradient of {function.name!r}, "
                    f"which already has {linked!r}"
                )


def _same(first: Function, second: Function) -> bool:
    return first is second or first.to_bytes() == second.to_bytes()
