"""Mixtures of experts. The choices stay on the GPU, so a decode step remains one graph."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....tensor_io._cuda import upload
from ..._core import FLOAT32, INT64
from ..._ops import ExpertOperands
from ._arguments import c_type, dtype_code, flat
from ._array import DeviceArray
from ._layers import as_floats
from ._reductions import sorting_order
from ._steps import Arrays, Steps, binds, ceil_div
from ._weights import PIECE_BYTES, Matrix

_MAX_SINGLE_PAIRS = 64  # with more, tokens that chose the same expert are taken together
_MAX_EXPERTS = 65535  # a grid's second dimension
_MATVEC_COLUMNS, _TILE_COLUMNS = 8, 64  # of a block


@binds("top_k")
def _top_k(steps: Steps, inputs: Arrays, outputs: Arrays, *, k: int) -> None:
    (x,) = inputs
    arguments = *as_floats(steps, inputs), outputs[0], x.size, x.shape[-1], k
    steps.spread(f"top_k<{c_type(x.dtype)}>", x.size, *arguments)


@binds("route_shares")
def _route_shares(steps: Steps, inputs: Arrays, outputs: Arrays, *, normalize: bool) -> None:
    (logits, choices), (out,) = inputs, outputs
    arrays = *as_floats(steps, [logits]), flat(steps.dense(choices)), out
    name, tokens = f"route_shares<{c_type(out.dtype)}>", math.prod(out.shape[:-1])
    steps.launch(name, [tokens], 32, *arrays, logits.shape[-1], out.shape[-1], normalize)


@binds("mix_experts")
def _mix_experts(steps: Steps, inputs: Arrays, outputs: Arrays, *, scale: float) -> None:
    (out,) = outputs
    arguments = *as_floats(steps, inputs, 3), out, out.size, *inputs[0].shape[-2:], float(scale)
    steps.spread(f"mix_experts<{c_type(out.dtype)}>", out.size, *arguments)


def _places(steps: Steps, matrices: Sequence[Matrix]) -> DeviceArray:
    """The addresses of each expert's matrix and scales, from one stack or a matrix for each."""

    def starts(array: DeviceArray | None, count: int) -> np.ndarray:
        if array is None:
            return np.zeros(count, np.int64)
        return array.pointer + array.strides[0] * np.arange(count)

    count = matrices[0].stored.shape[0] if matrices[0].stored.ndim == 3 else 1
    pairs = [np.stack([starts(it.stored, count), starts(it.scales, count)], 1) for it in matrices]
    places = steps.scratch([count * len(matrices), 2], INT64)
    upload(steps.gpu, np.concatenate(pairs), places.pointer, owner=places)
    return places


@binds("expert_linear")
def _expert_linear(
    steps: Steps, inputs: Arrays, outputs: Arrays, *, transposed: bool, **attrs: Any
) -> None:
    (x, choices, bias, weights, scales), (out,) = ExpertOperands.of(inputs, **attrs), outputs
    storage = {"encoding": attrs.get("encoding"), "block": attrs.get("block")}
    matrices = [
        Matrix.dense(steps, weight, *scales[index : index + 1], **storage)
        for index, weight in enumerate(weights)
    ]
    if not matrices:
        raise NotImplementedError("a table of experts is for the CPU; pass their matrices")
    places, choices = _places(steps, matrices), steps.dense(choices, INT64).reshape([-1])
    if (count := places.shape[0]) > _MAX_EXPERTS:
        raise NotImplementedError(f"a GPU takes {_MAX_EXPERTS} experts a layer; use the CPU")
    dtype, columns, pairs = matrices[0].stored.dtype, out.shape[-1], choices.size
    (bias,) = as_floats(steps, [] if bias is None else [bias], 1)
    sizes = count, pairs, pairs // math.prod(x.shape[:-1]), x.shape[-1], columns
    experts = matrices[0].struct(), places, choices, bias, *sizes
    x = steps.dense(x, out.dtype, align=PIECE_BYTES)
    is_few = pairs <= _MAX_SINGLE_PAIRS and out.dtype == FLOAT32
    if is_few and transposed and all(each.has_whole_pieces for each in matrices):
        grid = [ceil_div(columns, _MATVEC_COLUMNS), pairs]
        steps.launch(f"expert_matvec<{dtype.name.upper()}>", grid, 128, x, experts, out)
        return
    steps.fill(out, 0)
    arguments = x, experts, sorting_order(steps, choices), out, dtype_code(dtype), transposed
    grid = [ceil_div(columns, _TILE_COLUMNS), count]
    steps.launch(f"expert_product<{c_type(out.dtype)}>", grid, 128, *arguments)
