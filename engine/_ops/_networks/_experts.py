"""The one product of a mixture of experts: each row is multiplied by the matrices that it chose."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._core import (
    Call,
    DType,
    Op,
    Shape,
    Tensor,
    TensorSpec,
    apply,
    is_static,
    register_op,
    require_indices,
    require_same,
    sharpen,
    widen,
)
from .._arrays import broadcast_to, expand_dims, unstack
from .._formulas import attrs_if_set, given_inputs, widest_float
from ._quantized import (
    SCALED_ENCODINGS,
    Block,
    dequantize,
    require_storage,
    scales_of,
    storage_attrs,
    values_shape,
)
from ._softmax import one_hot


class ExpertTable:
    """Matrices that come and go between the runs of one plan, each at an address of its own.

    `like` describes one matrix, and is never loaded. A matrix may be put while a product runs,
    but not removed. It serves the CPU alone, and has no gradient.
    """

    def __init__(self, count: int, like: Tensor) -> None:
        self.storage, self.specs = storage_attrs(like), [like.spec]
        self.specs += [each.spec for each in given_inputs(scales_of(like))]
        self.addresses = np.zeros((count, 2), np.int64)  # of each matrix and its scales, or 0
        self.held: list[Sequence[np.ndarray]] = [()] * count

    def put(self, expert: int, matrix: np.ndarray, scales: np.ndarray | None = None) -> None:
        arrays = (matrix,) if scales is None else (matrix, scales)
        if [(x.dtype, x.shape) for x in arrays if x.flags.c_contiguous] != self.specs:
            raise ValueError(f"an expert must be contiguous {' and '.join(map(str, self.specs))}")
        self.held[expert] = arrays
        if scales is not None:
            self.addresses[expert, 1] = scales.ctypes.data
        self.addresses[expert, 0] = matrix.ctypes.data

    def remove(self, expert: int) -> None:
        self.addresses[expert, 0], self.held[expert] = 0, ()


class ExpertOperands(NamedTuple):
    """The op's inputs by name: tensors, arrays, shapes or dtypes."""

    x: Any
    choices: Any
    bias: Any
    weights: Sequence[Any]  # one stack, a matrix for each expert, or none beside a table
    scales: Sequence[Any]  # one for each of those, if the encoding keeps them apart

    @classmethod
    def of(
        cls,
        inputs: Sequence[Any],
        *,
        extras: Sequence[str],
        encoding: str | None = None,
        table: ExpertTable | None = None,
        **_: Any,
    ) -> "ExpertOperands":
        if tuple(extras) not in ((), ("bias",)):
            raise ValueError(f"{extras} are not its optional inputs")
        x, choices, *rest = inputs
        bias = rest.pop(0) if extras else None
        count, spare = divmod(len(rest), 2 if encoding in SCALED_ENCODINGS else 1)
        if spare or (count > 0) == (table is not None):
            raise ValueError("it needs a table or else matrices, with scales for each or for none")
        return cls(x, choices, bias, rest[:count], rest[count:])

    def matrices(self) -> list[Sequence[np.ndarray]]:
        """Of arrays: each expert's matrix, followed by its scales if it has any."""
        lists = [self.weights, self.scales] if self.scales else [self.weights]
        stacks = [each[0] for each in lists] if self.weights[0].ndim == 3 else lists
        return list(zip(*stacks, strict=True))


def _table_specs(table: object) -> list[TensorSpec]:
    """As those of a stack. A saved graph may hold anything under this name."""
    if not isinstance(table, ExpertTable):
        raise ValueError("its table is not an ExpertTable")
    return [TensorSpec(dtype, (len(table.held), *(shape or ()))) for dtype, shape in table.specs]


def _experts_shape(*shapes: Shape, transposed: bool, block: Block = None, **attrs: Any) -> Shape:
    if not all(map(is_static, shapes)):
        raise ValueError("every size must be known")
    x, choices, bias, weights, scales = ExpertOperands.of(shapes, **attrs)
    if not weights:
        stacks: list[Any] = [spec.shape for spec in _table_specs(attrs["table"])]
        weights, scales = stacks[:1], stacks[1:]
    is_stack = len(weights) == 1 and len(weights[0]) == 3
    if not is_stack and (len(weights[0]) != 2 or len({*weights}) > 1 or len({*scales}) > 1):
        raise ValueError("the weights must be one stack of matrices, or matrices of one shape")
    *_, rows, columns = values_shape(
        weights[0], scales[0] if scales else None, attrs.get("encoding"), block
    )
    outputs, depth = (rows, columns) if transposed else (columns, rows)
    if not choices or x not in ((*choices[:-1], depth), (*choices, depth)):
        raise ValueError(f"it needs a row of {depth} for each list of choices, or for each choice")
    sharpen(bias, (weights[0][0] if is_stack else len(weights), outputs))
    return *choices, outputs


def _experts_dtype(*dtypes: DType, **attrs: Any) -> DType:
    x, choices, bias, weights, scales = ExpertOperands.of(dtypes, **attrs)
    require_indices(choices)
    if weights:
        stored = [require_same(*each) for each in (weights, scales) if each]
    else:
        stored = [spec.dtype for spec in _table_specs(attrs["table"])]
    require_storage(attrs.get("encoding"), *stored)
    return widest_float(x, stored[0], x if bias is None else bias)


def _experts_reference(*arrays: np.ndarray, **attrs: Any) -> np.ndarray:
    operands, encoding = ExpertOperands.of(arrays, **attrs), attrs.get("encoding")
    x, choices, bias, weights, _ = operands
    matrices = operands.matrices() if weights else attrs["table"].held
    if x.ndim == choices.ndim:
        x = np.broadcast_to(x[..., None, :], (*choices.shape, x.shape[-1]))
    shapes, dtypes = [each.shape for each in arrays], [each.dtype for each in arrays]
    out = np.zeros(_experts_shape(*shapes, **attrs), _experts_dtype(*dtypes, **attrs))
    for expert, stored in enumerate(matrices):
        if stored and (chosen := choices == expert).any():
            matrix, *scales = stored
            if encoding:
                matrix = dequantize(matrix, encoding, *scales, block=attrs.get("block"))
            product = widen(x[chosen]) @ widen(matrix.T if attrs["transposed"] else matrix)
            out[chosen] = product if bias is None else product + widen(bias[expert])
    return out


def _experts_gradient(call: Call, upstream: Tensor) -> list[Tensor | None]:
    attrs = dict(call.attrs)
    x, choices, bias, weights, scales = ExpertOperands.of(call.inputs, **attrs)
    if not weights:
        raise ValueError("experts in a table come and go, so their product has no gradient")
    needs = ExpertOperands.of(call.needs, **attrs)
    gradients: list[Tensor | None] = [None] * len(call.inputs)
    is_shared, is_stack = x.ndim == choices.ndim, weights[0].ndim == 3
    if needs.x:
        back = attrs | {"transposed": not attrs["transposed"], "extras": ()}
        pulled = apply(EXPERT_LINEAR, upstream, choices, *weights, *scales, **back)
        gradients[0] = pulled.sum(-2) if is_shared else pulled
    if not (needs.bias or any(needs.weights)):
        return gradients
    experts = len(weights[0]) if is_stack else len(weights)
    is_chosen = one_hot(choices.reshape(choices.size), experts, upstream.dtype).T
    returned = upstream.reshape(choices.size, upstream.shape[-1])
    if needs.bias:
        gradients[2] = is_chosen @ returned
    if any(needs.weights):
        if is_shared:
            x = broadcast_to(expand_dims(x, -2), (*choices.shape, x.shape[-1]))
        given = x.reshape(choices.size, x.shape[-1])
        left, right = (returned, given) if attrs["transposed"] else (given, returned)
        stack = (expand_dims(is_chosen, 1) * left.T) @ right
        first = 2 + (bias is not None)
        gradients[first : first + len(weights)] = [stack] if is_stack else unstack(stack)
    return gradients


EXPERT_LINEAR = register_op(
    Op("expert_linear", _experts_reference, _experts_shape, _experts_dtype, _experts_gradient)
)


def expert_linear(
    x: Tensor,
    weights: Tensor | Sequence[Tensor] | ExpertTable,
    choices: Tensor,
    bias: Tensor | None = None,
    *,
    transposed: bool = True,
    reduced: bool = False,
) -> Tensor:
    """`x @ weights[e].T + bias[e]` for each expert `e` in `choices`, as [..., choices, outputs].

    `x` has a row for each list of choices, or for each choice. `weights` is a stack, a list or a
    table of matrices, which are [inputs, outputs] if not `transposed`. A choice that names no
    matrix gives zeros, so that passes over some of the experts add up to the whole. `reduced` is
    as for `linear`.
    """
    inputs = given_inputs(x, choices, bias)
    attrs = {"transposed": transposed, "extras": () if bias is None else ("bias",)}
    attrs |= attrs_if_set(reduced=reduced)
    if isinstance(weights, ExpertTable):
        return apply(EXPERT_LINEAR, *inputs, table=weights, **attrs, **weights.storage)
    weights = list(weights) if isinstance(weights, Sequence) else [weights]
    storage = storage_attrs(weights[0])
    if any(storage_attrs(each) != storage for each in weights):
        raise ValueError("the experts of one layer are stored in different ways; convert them anew")
    inputs += [*weights, *given_inputs(*map(scales_of, weights))]
    return apply(EXPERT_LINEAR, *inputs, **attrs, **storage)
