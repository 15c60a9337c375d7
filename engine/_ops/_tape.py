"""Reverse-mode differentiation: one backward sweep serves the tape and graphs alike.

It lies among the ops because an op that is a formula in other ops gets its gradient from it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from .._core import (
    Call,
    Op,
    Tensor,
    as_tensor,
    building,
    context,
    gradient_rule,
    is_compatible,
    is_float,
    no_gradient,
)
from ._arrays import identity, sum_like
from ._elementwise import astype


class RecordedOp(NamedTuple):
    op: Op
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    attrs: Mapping[str, Any]


class Tape:
    """The ops that depend on some source tensors, in the order they ran.

    Dispatch offers it each op while it is recording. `backward` then calls their gradient rules,
    last first. The rules call ops too, so an outer tape sees them and can differentiate again.
    """

    def __init__(self, sources: Iterable[Tensor]) -> None:
        self.entries: list[RecordedOp] = []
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
            self.entries.append(RecordedOp(op, inputs, outputs, attrs))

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
    entry: RecordedOp, needs: Sequence[bool], upstream: Sequence[Tensor | None]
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
            gradient = sum_like(gradient, source)
        if not is_compatible(gradient.spec.shape, source.spec.shape):
            raise ValueError(
                f"the gradient of {op.name} gave {gradient.spec} for an input of {source.spec}"
            )
        gradient = astype(gradient, source.dtype)
        yield source, gradient if gradient.device == source.device else gradient.to(source.device)


def record(
    body: Callable[[list[Tensor]], Any], inputs: Sequence[Tensor], needs: Sequence[bool]
) -> tuple[Any, Tape, list[Tensor]]:
    """Run `body` on `inputs` under a new tape: its result, the tape, and the tape's sources."""
    # A new tensor for each use, so that an input passed twice or also closed over stays distinct.
    given = [identity(x) if needed else x for x, needed in zip(inputs, needs, strict=True)]
    sources = [x for x, needed in zip(given, needs, strict=True) if needed]
    tape = Tape(sources)
    with tape.recording():
        return body(given), tape, sources


def pull_back(
    body: Callable[[list[Tensor]], Sequence[Tensor]],
    inputs: Sequence[Tensor],
    needs: Sequence[bool],
    upstream: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Run `body` again, and carry the gradients of its outputs back to the inputs that need one."""
    outputs, tape, sources = record(body, inputs, needs)
    found = iter(tape.backward(zip(outputs, upstream, strict=True), sources))
    return [next(found) if needed else None for needed in needs]
