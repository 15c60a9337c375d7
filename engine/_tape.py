"""Reverse-mode differentiation: one backward sweep serves the tape and graphs alike."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from . import _ops
from ._context import building, context
from ._dtypes import is_float
from ._op import Call, Op, gradient_rule, no_gradient
from ._shapes import is_compatible
from ._tensor import Tensor, as_tensor


class Entry(NamedTuple):
    op: Op
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    attrs: Mapping[str, Any]


class Tape:
    """The ops that depend on some source tensors, in the order they ran."""

    def __init__(self, sources: Iterable[Tensor]) -> None:
        self.entries: list[Entry] = []
        self.tracked = {source for source in sources if is_float(source.dtype)}

    def recording(self) -> AbstractContextManager[None]:
        return building(context.graph, (*context.tapes, self))

    def record(
        self, op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor], attrs: Mapping[str, Any]
    ) -> None:
        if op.gradient is no_gradient or self.tracked.isdisjoint(inputs):
            return
        if op.writes:
            raise ValueError(f"{op.name} changes a tensor in place, so it cannot be differentiated")
        if floats := [output for output in outputs if is_float(output.dtype)]:
            self.tracked.update(floats)
            self.entries.append(Entry(op, inputs, outputs, attrs))

    def backward(
        self, seeds: Iterable[tuple[Tensor, Tensor | None]], sources: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """The sources' gradients, given those of some results. It uses the tape up as it goes."""
        totals: dict[Tensor, Tensor] = {}
        for result, seed in seeds:
            if seed is not None and result in self.tracked:
                _accumulate(totals, result, seed)
        wanted = set(sources)
        while self.entries:
            entry = self.entries.pop()
            upstream = [
                totals.get(output) if output in wanted else totals.pop(output, None)
                for output in entry.outputs
            ]
            if any(gradient is not None for gradient in upstream):
                needs = [source in self.tracked for source in entry.inputs]
                for source, gradient in _input_gradients(entry, needs, upstream):
                    _accumulate(totals, source, gradient)
            self.tracked.difference_update(entry.outputs)
        return [totals.get(source) for source in sources]


def _accumulate(totals: dict[Tensor, Tensor], key: Tensor, gradient: Tensor) -> None:
    totals[key] = totals[key] + gradient if key in totals else gradient


def _input_gradients(
    entry: Entry, needs: Sequence[bool], upstream: Sequence[Tensor | None]
) -> Iterator[tuple[Tensor, Tensor]]:
    op, inputs, outputs, attrs = entry
    results = gradient_rule(op)(Call(inputs, outputs, attrs, needs), *upstream)
    if not isinstance(results, list | tuple) or len(results) != len(inputs):
        raise ValueError(
            f"the gradient of {op.name} must return a list with an item for each of its "
            f"{len(inputs)} inputs"
        )
    for source, needed, result in zip(inputs, needs, results, strict=True):
        if not needed or result is None:
            continue
        gradient = as_tensor(result, source.dtype)
        if op.elementwise and len(inputs) > 1:
            gradient = _ops.sum_like(gradient, source)
        if not is_compatible(gradient.spec.shape, source.spec.shape):
            raise ValueError(
                f"the gradient of {op.name} gave {gradient.spec} for an input of {source.spec}"
            )
        gradient = _ops.astype(gradient, source.dtype)
        yield source, gradient if gradient.device == source.device else gradient.to(source.device)
