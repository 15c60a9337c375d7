"""The op record, and the registry that finds ops and their gradients by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from ._dtypes import DType
from ._errors import NotFoundError
from ._shapes import TensorSpec, same_shape

if TYPE_CHECKING:
    from ._tensor import Tensor


class Call(NamedTuple):
    """One use of an op, as its gradient rule sees it."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    attrs: Mapping[str, Any]
    needs: Sequence[bool]  # per input: is its gradient wanted?


GradientRule = Callable[..., Sequence["Tensor | None"]]


def _first_dtype(dtype: DType, *_: DType, **__: Any) -> DType:
    return dtype


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Op:
    """Everything the engine knows about one kind of operation.

    `reference`, `shape` and `dtype` take one argument per input (its array, shape or dtype) and
    the attributes as keywords. They return one result, or a list if `multiple` is set.
    `gradient(call, *upstream)` is written in other ops and returns a tensor or None per input;
    the upstream gradient of an output that nothing used is None.
    """

    name: str
    reference: Callable[..., Any]
    shape: Callable[..., Any] = same_shape
    dtype: Callable[..., Any] = _first_dtype
    gradient: GradientRule | None = None
    inputs: tuple[str, ...] = ("*inputs",)  # a starred name is a list of any length
    outputs: tuple[str, ...] = ("output",)
    multiple: bool = False
    elementwise: bool = False  # broadcasts its inputs; gradients are summed back to their shapes
    view: bool = False  # output i may share input i's memory, and reads no input's values
    stateful: bool = False  # has an effect: never dropped, merged, folded or reordered
    writes: tuple[int, ...] = ()  # inputs changed in place, which is an effect too
    any_rank: bool = False  # `shape` accepts None for an input of unknown rank
    any_device: bool = False  # `reference` serves every device, and is told which by `device=`

    def __repr__(self) -> str:
        return f"<Op {self.name}>"

    def infer(self, specs: Sequence[TensorSpec], attrs: Mapping[str, Any]) -> list[TensorSpec]:
        """The outputs' specs. Inputs that do not fit raise an error that names this op."""
        shapes = [spec[1] for spec in specs]
        try:
            dtype = self.dtype(*[spec[0] for spec in specs], **attrs)
            if None in shapes and not self.any_rank:
                return [TensorSpec(each, None) for each in (dtype if self.multiple else [dtype])]
            shape = self.shape(*shapes, **attrs)
        except (TypeError, ValueError, IndexError) as error:
            error.args = (f"{self.name}({', '.join(map(str, specs))}): {error}",)
            raise
        if self.multiple:
            return [TensorSpec(*pair) for pair in zip(dtype, shape, strict=True)]
        return [TensorSpec(dtype, shape)]


_OPS: dict[str, Op] = {}
_ADDED_GRADIENTS: dict[Op, GradientRule] = {}


def register_op(op: Op) -> Op:
    """Make `op` known by its name, so that graphs which use it can be saved and loaded."""
    if _OPS.setdefault(op.name, op) is not op:
        raise ValueError(f"an op named {op.name!r} is already registered; choose another name")
    return op


def get_op(op: Op | str) -> Op:
    """The record of a registered op."""
    if isinstance(op, Op):
        return op
    if op not in _OPS:
        raise NotFoundError(f"there is no op of type {op!r}; add it with register_op")
    return _OPS[op]


def list_ops() -> list[str]:
    """The names of all registered ops, sorted."""
    return sorted(_OPS)


def register_gradient(op: Op | str) -> Callable[[GradientRule], GradientRule]:
    """A decorator that gives a gradient rule to an op that has none."""
    record = get_op(op)

    def register(rule: GradientRule) -> GradientRule:
        if record.gradient or _ADDED_GRADIENTS.setdefault(record, rule) is not rule:
            raise ValueError(
                f"{record.name} already has a gradient; use custom_gradient to replace it"
            )
        return rule

    return register


def gradient_rule(op: Op) -> GradientRule:
    if rule := op.gradient or _ADDED_GRADIENTS.get(op):
        return rule
    raise NotFoundError(
        f"op type {op.name} has no gradient; add one with register_gradient, "
        "or put stop_gradient around it"
    )


def no_gradient(call: Call, *_: Tensor | None) -> list[None]:
    """The rule of an op through which no gradient flows."""
    return [None] * len(call.inputs)
