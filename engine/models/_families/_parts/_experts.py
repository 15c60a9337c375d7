"""A layer of experts: a router chooses a few for each token, and one product runs them all."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from .... import _ops
from ...._core import Tensor

if TYPE_CHECKING:
    from ._parameters import Parameters

Matrices: TypeAlias = "Tensor | Sequence[Tensor] | _ops.ExpertTable"


class Stack(NamedTuple):
    """One projection of every expert in a layer."""

    names: tuple[str, ...]  # of one tensor [experts, ...], or of a matrix for each expert
    outputs: int
    inputs: int
    is_one_tensor: bool = True
    bias: str | None = None  # [experts, outputs]
    transposed: bool = True  # whether the matrices are [outputs, inputs]

    def matrices(self, parameters: "Parameters") -> Matrices:
        tensors = [parameters.tensors[name] for name in self.names]
        return tensors[0] if self.is_one_tensor else tensors


@dataclass(frozen=True, slots=True, kw_only=True)
class Mixture:
    """One layer's router and experts, by the names of their tensors."""

    layer: int
    count: int
    chosen: int  # for each token
    router: str  # a projection
    router_has_bias: bool
    normalizes: bool  # whether the chosen experts' shares add up to 1
    stacks: tuple[Stack, ...]  # gate and up, as one or as two, and then down
    gate: Callable[..., Tensor]  # from the results of all stacks but the last, to its input

    def shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield f"{self.router}.weight", (self.count, self.stacks[0].inputs)
        if self.router_has_bias:
            yield f"{self.router}.bias", (self.count,)
        for stack in self.stacks:
            shape = (stack.outputs, stack.inputs)[:: 1 if stack.transposed else -1]
            for name in stack.names:
                yield name, (self.count, *shape) if stack.is_one_tensor else shape
            if stack.bias:
                yield stack.bias, (self.count, stack.outputs)

    def route(self, parameters: "Parameters", x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts, best first, and their shares: both [..., chosen]."""
        logits = parameters.project(self.router, x)
        return _ops.route(logits, self.chosen, normalize=self.normalizes)

    def run(
        self,
        parameters: "Parameters",
        x: Tensor,
        choices: Tensor,
        weights: Sequence[Matrices] | None = None,
    ) -> Tensor:
        """What each chosen expert makes of its token: [..., chosen, width].

        `weights` stand in for the stacks, where only some of the experts are in memory.
        """

        def product(index: int, x: Tensor) -> Tensor:
            stack = self.stacks[index]
            matrices = stack.matrices(parameters) if weights is None else weights[index]
            bias = parameters.tensors[stack.bias] if stack.bias else None
            options = {"transposed": stack.transposed, "reduced": parameters.reduced}
            return _ops.expert_linear(x, matrices, choices, bias, **options)

        last = len(self.stacks) - 1
        return product(last, self.gate(*(product(index, x) for index in range(last))))
