"""Layers of experts under a budget: one op, which has the chosen experts brought and runs them."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from ... import _ops
from ..._compiler import function
from ..._core import (
    Arrays,
    Call,
    EagerTensor,
    Op,
    Step,
    Tensor,
    Weight,
    apply,
    building,
    graph_for,
    kernel,
    no_gradient,
)
from ..._gradients import vjp
from ..._ops import ExpertTable
from .._families._architecture import Parameters
from .._families._parts._experts import Mixture, Stack
from .._files._scaled import Viewed
from .._files._weights import StoredWeight
from .._generation._decoder import CHUNK_TOKENS
from ._expert import Expert
from ._expert_cache import ExpertCache
from ._pieces import Piece

_PLANNED_TOKENS = 4  # a plan keeps its buffers, in every layer
_FEW_TOKENS = 32  # with more than so many, the kernels' choices no longer depend on their number

Run = Callable[[Tensor, Tensor], Tensor]


class Layer:
    """A mixture's experts, and the tables in which its products find those that are in memory."""

    def __init__(self, mixture: Mixture, stored: Mapping[str, StoredWeight]) -> None:
        self.mixture, self._stored = mixture, stored
        self.names = [
            each for stack in mixture.stacks for name in stack.names for each in self._parts(name)
        ]
        self.likes = [self._like(stack) for stack in mixture.stacks]
        self.tables = [ExpertTable(mixture.count, like) for like in self.likes]
        self.experts = [
            Expert(index, self.tables, [self._pieces(stack, index) for stack in mixture.stacks])
            for index in range(mixture.count)
        ]

    def weights(self, indexes: Sequence[int]) -> list[list[Weight]]:
        """For each stack, handles of these experts' matrices. The tables must hold them."""
        return [
            [self._handle(stack, index, table.held[index]) for index in indexes]
            for stack, table in zip(self.mixture.stacks, self.tables, strict=True)
        ]

    def _parts(self, name: str) -> list[str]:
        """The names of a weight, and of its scales if they are kept apart."""
        scales = self._stored[name].scales
        return [name, scales] if scales else [name]

    def _pieces(self, stack: Stack, index: int) -> list[Piece]:
        name, place = (stack.names[0], index) if stack.is_one_tensor else (stack.names[index], None)
        return [Piece(self._stored[each].entry, place) for each in self._parts(name)]

    def _like(self, stack: Stack) -> Weight:
        """What all of a stack's matrices are like."""
        forms = {
            tuple((it.entry.spec.dtype, it.entry.spec.shape, it.block) for it in parts)
            for parts in (
                [self._stored[each] for each in self._parts(name)] for name in stack.names
            )
        }
        if len(forms) > 1:
            raise ValueError(
                f"the experts beside {stack.names[0]} are stored in different ways; "
                "convert them anew"
            )
        return self._handle(stack, 0, ())

    def _handle(self, stack: Stack, index: int, arrays: Sequence[np.ndarray]) -> Weight:
        weight = None
        names = self._parts(stack.names[0 if stack.is_one_tensor else index])
        for place, name in reversed(list(enumerate(names))):
            stored = self._stored[name]
            spec = stored.entry.spec
            stored = stored._replace(entry=Viewed(stored.entry, spec.shape[-2:], spec.dtype))
            weight = stored.weight(partial(arrays.__getitem__, place), name=name, scales=weight)
        assert weight is not None
        return weight


class Mixtures:
    """A model's layers of experts, and the one cache that they share."""

    def __init__(self, layers: Sequence[Layer], require_open: Callable[[], None]) -> None:
        self._layers = layers
        self._numbers = {layer.mixture.layer: number for number, layer in enumerate(layers)}
        mixture = layers[0].mixture
        experts = [layer.experts for layer in layers]
        self.cache = ExpertCache(experts, chosen=mixture.chosen, require_open=require_open)
        # What a token has inside the experts, which take a long prompt a chunk at a time.
        self.inner_values = 3 * mixture.chosen * mixture.stacks[-1].inputs

    def mix(
        self, parameters: Parameters, mixture: Mixture, x: Tensor, addend: Tensor, scale: float
    ) -> Tensor:
        number = self._numbers[mixture.layer]
        choices, shares = mixture.route(parameters, x)
        # Layers change their input little, so the next router mostly names its experts from this.
        following = self._layers[number + 1 : number + 2]
        guesses = [layer.mixture.route(parameters, x)[0] for layer in following]
        is_planned = graph_for([x]) is not None and x.size <= _PLANNED_TOKENS * x.shape[-1]
        use = _Use(self.cache, number, self._layers[number], parameters, is_planned=is_planned)
        results = apply(_CACHED_EXPERTS, x, choices, *guesses, use=use)
        return _ops.mix_experts(results, shares, addend=addend, scale=scale)


class _Use:
    """One place where a layer's experts are run."""

    def __init__(
        self,
        cache: ExpertCache,
        number: int,
        layer: Layer,
        parameters: Parameters,
        *,
        is_planned: bool,
    ) -> None:
        self._cache, self._number, self._layer = cache, number, layer
        self._parameters = parameters
        self._run: Run = partial(layer.mixture.run, parameters, weights=layer.tables)
        self._is_planned = is_planned

    def bind(self, inputs: Arrays, out: np.ndarray) -> Step | None:
        if not all(each.flags.c_contiguous for each in inputs):
            return None
        x, choices, *guesses = (each.reshape(-1, each.shape[-1]) for each in inputs)
        out, count = out.reshape(*choices.shape, -1), self._layer.mixture.count
        with building(None):
            plan = self._is_planned and function(self._run, optimize=False).plan(x, choices)

        def run(x: np.ndarray, choices: np.ndarray) -> np.ndarray:
            if plan:
                return plan.run((x, choices))[0]
            with building(None):
                return self._run(EagerTensor(x), EagerTensor(choices)).numpy()

        def compute(group: list[int] | None) -> None:
            if group is None and len(x) <= CHUNK_TOKENS:
                out[...] = run(x, choices)
                return
            for tokens, own in _shares_of(group or range(count), choices, count):
                rows, columns = np.nonzero(own >= 0)
                out[tokens[rows], columns] = run(x[tokens], own)[rows, columns]

        likely = guesses[0] if guesses else None
        shortcut = self._cache.shortcut(self._number, choices) if plan else None
        return partial(self._cache.serve, self._number, choices, likely, compute, shortcut)

    def forward(self, *inputs: np.ndarray) -> np.ndarray:
        x, choices, *_ = dense = [np.ascontiguousarray(each) for each in inputs]
        step = self.bind(dense, out := np.empty((*choices.shape, x.shape[-1]), x.dtype))
        assert step
        step()
        return out

    def backward(self, x: np.ndarray, choices: np.ndarray, upstream: np.ndarray) -> np.ndarray:
        """The gradient of `x`. The experts are run again, so that none is held meanwhile."""
        mixture, shape = self._layer.mixture, x.shape
        x, choices = (it.reshape(-1, it.shape[-1]) for it in (x, choices))
        upstream, gradient = upstream.reshape(*choices.shape, -1), np.zeros_like(x)

        def compute(part: list[int] | None) -> None:
            """As a layer that has only these experts, since a table has no gradient."""
            group: list[int] = part or np.unique(choices).tolist()
            places = np.full(mixture.count + 1, -1)
            places[group] = range(len(group))
            names = [stack.bias for stack in mixture.stacks if stack.bias]
            biases = {it: EagerTensor(self._parameters.tensors[it].numpy()[group]) for it in names}
            parameters = Parameters(biases, reduced=self._parameters.reduced)
            run = partial(mixture.run, parameters, weights=self._layer.weights(group))
            for tokens, own in _shares_of(group, choices, mixture.count):
                some = partial(run, choices=EagerTensor(places[own]))
                _, (pulled,) = vjp(some, [EagerTensor(x[tokens])], EagerTensor(upstream[tokens]))
                gradient[tokens] += pulled.numpy()

        with building(None):
            self._cache.serve(self._number, choices, None, compute)
        return gradient.reshape(shape)


def _shares_of(
    group: Sequence[int], choices: np.ndarray, count: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Chunk by chunk, the tokens that chose from the group, and their choices with -1 for others.

    A few more tokens may come along, so that each is computed just as it would be among all.
    """
    is_member = np.zeros(count, bool)
    is_member[group] = True
    for start in range(0, len(choices), CHUNK_TOKENS):
        chunk = choices[start : start + CHUNK_TOKENS]
        own = np.where(is_member[chunk], chunk, -1)
        is_idle = (own < 0).all(axis=1)
        if busy := len(chunk) - int(is_idle.sum()):
            tokens = np.argsort(is_idle, kind="stable")[: max(busy, _FEW_TOKENS)]
            yield start + tokens, own[tokens]


def _gradient(call: Call, upstream: Tensor) -> list[Tensor | None]:
    pulled = apply(_CACHED_EXPERTS_BACKWARD, *call.inputs[:2], upstream, **call.attrs)
    return [pulled, *itertools.repeat(None, len(call.inputs) - 1)]


# Not registered, since a graph that holds them could not be saved.
_CACHED_EXPERTS = Op(
    "cached_experts",
    lambda *arrays, use: use.forward(*arrays),
    shape=lambda x, choices, *_, use: (*choices, x[-1]),
    gradient=_gradient,
)
_CACHED_EXPERTS_BACKWARD = Op(
    "cached_experts_backward",
    lambda *arrays, use: use.backward(*arrays),
    shape=lambda x, *_, use: x,
    gradient=no_gradient,
)
kernel(_CACHED_EXPERTS, "cpu")(lambda inputs, outputs, use: use.bind(inputs, outputs[0]))
