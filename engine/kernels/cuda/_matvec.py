"""Products of a few rows with a weight matrix, which are nearly all of a decode step.

In a plan, neighbouring products of one input become one launch: the query, key and value
projections, and the gate and up projections together with their activation.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._core import FLOAT32
from ._arguments import flat
from ._array import DeviceArray
from ._sources import ROWS_AT_ONCE
from ._steps import Launch, Steps, ceil_div, prepare
from ._weights import PIECE_BYTES, Matrix

MAX_ROWS = 16  # with more, cuBLAS and its tensor cores are faster
_WARPS = 4


class Projection(NamedTuple):
    """`out = scale * x @ weight.T + bias + addend`. All but the weight are row-major."""

    weight: Matrix  # [columns, depth]
    out: DeviceArray
    addend: DeviceArray | None
    bias: DeviceArray | None
    scale: float

    def struct(self) -> tuple[Any, ...]:
        terms = self.addend, flat(self.bias)
        return self.weight.struct(), self.out, *terms, self.out.shape[1], self.scale


class Gating(NamedTuple):
    """What a launch means that computes `out = activation(gate) * up` in float32."""

    gate: DeviceArray
    up: DeviceArray
    out: DeviceArray
    kind: int

    def joined(self, _: Any) -> None:
        return None


class _Matvec(NamedTuple):
    x: DeviceArray
    projections: tuple[Projection, ...]

    def launch(self, gating: Gating | None = None) -> Launch:
        (rows, depth), first = self.x.shape, self.projections[0]
        at_once = 1 if rows == 1 else ROWS_AT_ONCE
        warps = sum(ceil_div(each.out.shape[1], 2) for each in self.projections)
        blocks = ceil_div(first.out.shape[1] if gating else warps, _WARPS) * ceil_div(rows, at_once)
        structs = [each.struct() for each in self.projections]
        structs += [first._replace(out=first.out[:, :0]).struct()] * (3 - len(structs))
        return prepare(
            self.x.gpu,
            f"matvec<{first.weight.stored.dtype.name.upper()}, {at_once}>",
            [blocks],
            32 * _WARPS,
            *(self.x, rows, depth, *structs),
            *((gating.out, gating.kind) if gating else (None, 0)),
            meaning=None if gating else self,
        )

    def joined(self, following: "_Matvec | Gating") -> Launch | None:
        outs = [each.out for each in self.projections]
        if isinstance(following, Gating):
            given = [_place(following.gate), _place(following.up)]
            fits = (
                list(map(_place, outs)) == given
                and len({each.weight.encoding for each in self.projections}) == 1
                and self._is_independent(following.out)
            )
            return self.launch(following) if fits else None
        both = _Matvec(self.x, self.projections + following.projections)
        fits = (
            len(both.projections) <= 3
            and (following.x.pointer, following.x.shape) == (self.x.pointer, self.x.shape)
            and len({each.weight.stored.dtype for each in both.projections}) == 1
            and all(self._is_independent(each.out) for each in following.projections)
            and all(map(following._is_independent, outs))
        )
        return both.launch() if fits else None

    def _is_independent(self, written: DeviceArray) -> bool:
        """A plan reuses buffers, so even an unrelated result may lie where an operand did."""
        fields: Sequence[Any] = [
            self.x,
            *(field for each in self.projections for field in (*each, *each.weight)),
        ]
        return not any(written.overlaps(x) for x in fields if isinstance(x, DeviceArray))


def _place(array: DeviceArray) -> tuple[int, int]:
    return array.pointer, array.size


def bind_matvec(steps: Steps, x: DeviceArray, projection: Projection) -> bool:
    """False if these kernels do not suit the product."""
    weight, (rows, depth) = projection.weight, x.shape
    if rows > MAX_ROWS or not depth or projection.out.dtype != FLOAT32:
        return False
    if weight.has_whole_pieces:
        dense = steps.dense(x, FLOAT32, align=PIECE_BYTES)
        steps.calls.append(_Matvec(dense, (projection,)).launch())
    elif not weight.encoding and weight.transposed().has_whole_pieces:
        strips = ceil_div(weight.stored.shape[0] * weight.stored.dtype.itemsize, 2 * PIECE_BYTES)
        by_depth = projection._replace(weight=weight.transposed())
        arguments = steps.dense(x, FLOAT32), rows, depth, by_depth.struct()
        steps.launch(
            f"vecmat<{weight.stored.dtype.name.upper()}>", [strips * rows], 256, *arguments
        )
    else:
        return False
    return True
