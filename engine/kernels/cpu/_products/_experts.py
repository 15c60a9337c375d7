"""The experts' product: rows are grouped by expert, and each group goes to a product kernel.

No row is moved. A group is a range of picks, which name each row's source and its result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...._core import FLOAT32, Arrays, Step, kernel
from ...._ops import EXPERT_LINEAR, ExpertOperands, ExpertTable, decoded_shape
from .._layouts import is_dense, is_index, weight_type
from .._rows import bind_quantized_rows
from .._threads._launch import NativeStep, launch
from ..jit._compiler import address_of
from ..jit._target import host
from ._blocked import blocked_kernel, panel_width
from ._operands import Left, Right, describe_right, round_left
from ._streaming import streaming_kernel
from ._tiles import Product

if TYPE_CHECKING:
    from ..jit._code import Code
    from ..jit._values import Pointer, Value

_SMALL_GROUP = 8  # the most rows that are streamed, where other groups have more than that


class _Groups(NamedTuple):
    """What the grouping leaves for the products, as int64 arrays or a kernel's pointers."""

    bounds: Any  # each expert's range of picks
    picks: Any
    chosen: Any  # the experts that have rows, then -1


def _emit_grouping(code: Code) -> None:
    """A counting sort, in one task. It also zeroes the results that no expert will give."""
    pairs, experts, share, columns = code.integers(4)
    choices, addresses, *tables = (code.pointer("int64") for _ in range(5))
    (bounds, picks, chosen), out = _Groups(*tables), code.pointer()

    def stop_of(pair: Value) -> Pointer:
        """Choices that name no expert share a spare range."""
        expert = choices.load(pair)
        return bounds + 2 * code.select((expert >= 0) & (expert < experts), expert, experts) + 1

    with code.loop(0, experts) as expert:
        bounds.store(2 * expert + 1, code.value(0))
        chosen.store(expert, code.value(-1))
    with code.loop(0, pairs) as pair:
        stop_of(pair).store(0, stop_of(pair).load() + 1)
    bounds.store(2 * experts + 1, code.value(-1))
    first, groups = code.variable(0), code.variable(0)
    with code.loop(0, experts) as expert:
        count = bounds.load(2 * expert + 1)
        bounds.store(2 * expert, code.value(-1).splat(2))
        with code.when((count > 0) & addresses.load(2 * expert).differs(0)):
            bounds.store(2 * expert, first.get().splat(2))
            chosen.store(groups.get(), expert)
            first.add(count)
            groups.add(1)
    with code.loop(0, pairs) as pair:
        stop, result = stop_of(pair), out + pair * columns
        with code.either(stop.load() >= 0) as (present, absent):
            with present:
                picks.store(2 * stop.load(), code.join([pair // share, pair]))
                stop.store(0, stop.load() + 1)
            with absent:
                code.sweep(0, columns, lambda i, n: result.store(i, code.value(0.0).splat(n)))


def _emit_groups(code: Code) -> None:
    """A task is one tile of columns, for one of the chosen experts."""
    template = Product(*code.integers(len(Product._fields)))
    across, bias_bytes, largest = code.integers(3)
    addresses, variants, *tables = (code.pointer("int64") for _ in range(5))
    bounds, picks, chosen = _Groups(*tables)
    with code.loop(code.start // across, (code.stop + across - 1) // across) as group:
        expert = chosen.load(group)
        first, stop = (bounds.load(2 * code.maximum(expert, 0) + n) for n in (0, 1))
        with code.when((expert >= 0) & (first < stop)):
            variant = variants + 3 * (code.minimum(stop - first, largest) - 1)
            product = template._replace(
                left=variant.load(1),
                left_stride=variant.load(2),
                right=addresses.load(2 * expert),
                scales=addresses.load(2 * expert + 1),
                bias=template.bias + expert * bias_bytes,
                picks=picks + 2 * first,
                rows=stop - first,
                tile_rows=stop - first,
            )
            tiles = [
                code.minimum(code.maximum(task - group * across, 0), across)
                for task in (code.start, code.stop)
            ]
            code.run(variant.load(0), code.pack(product), tiles[0], tiles[1], code.scratch)


def _locate(
    operands: ExpertOperands, table: ExpertTable | None
) -> tuple[np.ndarray, list[np.ndarray]] | None:
    """The addresses of each expert's matrix and scales, and arrays laid out as they are."""
    if table:
        blanks = [np.ndarray(shape or (), dtype) for dtype, shape in table.specs]  # never touched
        return table.addresses, blanks
    lists = [each for each in (operands.weights, operands.scales) if each]
    is_stack = lists[0][0].ndim == 3
    addresses = np.zeros((len(lists[0][0] if is_stack else lists[0]), 2), np.int64)
    if not len(addresses) or any(len({x.strides for x in each}) > 1 for each in lists):
        return None
    for column, arrays in zip(addresses.T, lists, strict=False):
        column[:] = [each.ctypes.data for each in arrays]
        if is_stack:
            column += arrays[0].strides[0] * np.arange(len(column))
    return addresses, [each[0][0] if is_stack else each[0] for each in lists]


class _Products:
    """Launches the products of one call's groups. All the matrices are laid out as `right` is."""

    def __init__(
        self, x: np.ndarray, right: Right, out: np.ndarray, bias: np.ndarray | None, reduced: bool
    ) -> None:
        self.x, self.right, self.out, self.bias = x.reshape(-1, x.shape[-1]), right, out, bias
        tokens, limit = math.prod(out.shape[:-2]), right.streamed_rows
        streaming = tokens <= limit
        self.left = round_left(
            self.x, right, out.shape[-1], streamed_rows=tokens * streaming, reduced=reduced
        )
        streamed = self.left if streaming else Left(self.x)
        sizes = range(1, 1 + (tokens if streaming else min(limit, _SMALL_GROUP)))
        variants = [self._variant(streamed, rows) for rows in sizes]
        self.variants = np.array(variants + ([] if streaming else [self._variant(self.left)]))

    def _variant(self, left: Left, rows: int = 0) -> list[int]:
        """The kernel for groups of so many rows, or else for large ones, and what it reads."""
        bias_type = "float32" if self.bias is None else weight_type(self.bias[0])
        types = self.right.types(bias=bias_type, rounding=left.rounding, indexed=True)
        chosen = streaming_kernel(types, rows) if rows else blocked_kernel(types)
        return [address_of(chosen), left.array.ctypes.data, left.stride]

    def launch(self, groups: _Groups, addresses: np.ndarray, owned: object) -> NativeStep:
        columns, depth = self.out.shape[-1], self.x.shape[1]
        tile = max(32, panel_width(host()))
        template = Product(
            *(0, 0, self.out, 0, columns, depth, 0),
            out_stride=columns,
            tile_rows=0,
            tile_columns=tile,
            bias=self.bias,
            **self.right.strides,
        )
        across, bias_bytes = -(-columns // tile), 0 if self.bias is None else self.bias.strides[0]
        sizes = across, bias_bytes, len(self.variants)
        return launch(
            (_emit_groups,),
            [*template, *sizes, addresses, self.variants, *groups],
            tasks=across * min(len(groups.chosen), self.out.size // columns),
            work=self.out.size * depth,
            owned=(self, owned),
        )


@kernel(EXPERT_LINEAR, "cpu")
def _bind_experts(
    inputs: Arrays,
    outputs: Arrays,
    *,
    transposed: bool,
    block: Sequence[int] | None = None,
    reduced: bool = False,
    **attrs: Any,
) -> Step | None:
    operands, (out,), encoding = ExpertOperands.of(inputs, **attrs), outputs, attrs.get("encoding")
    (x, choices, bias, *_), table = operands, attrs.get("table")
    is_readable = is_dense(x, out) and is_index(choices) and (bias is None or weight_type(bias[0]))
    if not (is_readable and (located := _locate(operands, table))):
        return None
    addresses, (matrix, *scales) = located
    pairs, experts = choices.size, len(addresses)
    groups = _Groups(*(np.zeros(size, np.int64) for size in (2 * experts + 2, 2 * pairs, experts)))
    sizes = [pairs, experts, pairs * x.shape[-1] // x.size, out.shape[-1]]
    arguments = [*sizes, choices, addresses, *groups, out]
    steps: list[NativeStep | None] = [launch((_emit_grouping,), arguments, tasks=1, work=pairs)]
    if transposed or not encoding:
        if not (right := describe_right(matrix, transposed, encoding, *scales, block=block)):
            return None
        products = _Products(x, right, out, bias, reduced)
        steps += [products.left.step, products.launch(groups, addresses, (inputs, table))]
        return NativeStep.merge(list(filter(None, steps)))
    # Quantized blocks run across the depth here, as in a gradient: each matrix is decoded first.
    decoded = np.empty(decoded_shape(matrix.shape, encoding), FLOAT32)
    if table or not (right := describe_right(decoded, False)):
        return None
    products, rows = _Products(x, right, out, bias, reduced), np.arange(len(decoded))
    steps.append(products.left.step)
    everywhere = np.full_like(addresses, decoded.ctypes.data)
    for expert, (matrix, *scales) in enumerate(operands.matrices()):
        stored = [matrix, rows, *scales]
        if not (decode := bind_quantized_rows(stored, [decoded], encoding=encoding, block=block)):
            return None
        alone = groups._replace(chosen=np.array([expert]))
        steps += [decode, products.launch(alone, everywhere, decoded)]
    return NativeStep.merge(list(filter(None, steps)))
