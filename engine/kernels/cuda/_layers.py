"""Norms, rope, activations, softmax, losses and the optimizer step."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from ..._core import FLOAT32, is_float
from ..._ops import ADAMW_STEP, check_labels
from ._arguments import c_type, flat
from ._array import DeviceArray
from ._indexing import check_extremes
from ._matvec import Gating
from ._sources import enum
from ._steps import Arrays, Steps, binds, ceil_div

_COLUMNS_PER_THREAD = 4


def as_floats(steps: Steps, arrays: Arrays, count: int = 0) -> list[tuple[Any, ...]]:
    """As `Floats`, with absent ones after them up to `count`."""
    dense = [steps.dense(x, None if is_float(x.dtype) else FLOAT32) for x in arrays]
    return [flat(array) for array in [*dense, *[None] * (count - len(arrays))]]


def _by_rows(steps: Steps, name: str, rows: DeviceArray, *arguments: Any, **more: Any) -> None:
    """A block to each row. The kernel takes `arguments`, the width, and then `more`."""
    width = rows.shape[-1]
    threads = 32 * min(32, max(1, ceil_div(width, 32 * _COLUMNS_PER_THREAD)))
    grid = [math.prod(rows.shape[:-1])]
    steps.launch(f"{name}<{c_type(rows.dtype)}>", grid, threads, *arguments, width, *more.values())


@binds("normalize")
def _normalize(steps: Steps, inputs: Arrays, outputs: Arrays, **attrs: Any) -> None:
    options = {"centered": attrs["centered"], "epsilon": attrs["epsilon"]}
    _by_rows(steps, "normalize", outputs[0], *as_floats(steps, inputs, 3), outputs[0], **options)


@binds("normalize_backward")
def _normalize_backward(steps: Steps, inputs: Arrays, outputs: Arrays, **attrs: Any) -> None:
    options = {"centered": attrs["centered"], "epsilon": attrs["epsilon"]}
    arrays = as_floats(steps, [inputs[0], inputs[1], inputs[-1], outputs[0]])
    _by_rows(steps, "normalize_backward", inputs[-1], *arrays, **options)


def _rope(
    steps: Steps,
    inputs: Arrays,
    outputs: Arrays,
    *,
    interleaved: bool = False,
    head_size: int = 0,
    of: Any = None,
) -> None:
    turned, direction, wide = (inputs[2], -1.0, inputs[2]) if of else (inputs[0], 1.0, outputs[0])
    size = inputs[1].shape[-1]
    options = {
        "size": size,
        "head_size": head_size or size,
        "interleaved": interleaved,
        "direction": direction,
    }
    _by_rows(steps, "rope", wide, *as_floats(steps, [turned, inputs[1], outputs[0]]), **options)


binds("rope", "rope_backward")(_rope)


@binds("embedding")
def _embedding(steps: Steps, inputs: Arrays, outputs: Arrays) -> None:
    (table, ids, *addend), (out,) = inputs, outputs
    table_floats, addend_floats = as_floats(steps, [table, *addend], 2)
    arguments = table_floats, flat(steps.dense(ids)), addend_floats, out
    _by_rows(steps, "embedding", out, *arguments, table_rows=table.shape[0])


def _activation_code(kind: str) -> int:
    return enum("activations.cuh", "Activation")[kind]


@binds("activate")
def _activate(steps: Steps, inputs: Arrays, outputs: Arrays, *, kind: str) -> None:
    (out,), code = outputs, _activation_code(kind)
    is_gated = len(inputs) == 2 and all(x.dtype == FLOAT32 and x.is_row_major for x in inputs)
    meaning = Gating(inputs[0], inputs[1], out, code) if is_gated else None
    arguments = *as_floats(steps, inputs, 2), out, out.size, code
    steps.spread(f"activate<{c_type(out.dtype)}>", out.size, *arguments, meaning=meaning)


@binds("gated")
def _gated(
    steps: Steps,
    inputs: Arrays,
    outputs: Arrays,
    *,
    kind: str,
    interleaved: bool = False,
    limit: float = 0.0,
) -> None:
    (out,), width = outputs, outputs[0].shape[-1]
    if len(inputs) == 2:
        halves = *as_floats(steps, inputs), width, 1
    else:
        both = steps.dense(inputs[0])
        halves = (
            flat(both),
            flat(both[..., 1 if interleaved else width :]),
            2 * width,
            1 + interleaved,
        )
    arguments = halves, out, out.size, width, _activation_code(kind), float(limit)
    steps.spread(f"gated<{c_type(out.dtype)}>", out.size, *arguments)


@binds("activate_backward")
def _activate_backward(
    steps: Steps, inputs: Arrays, outputs: Arrays, *, kind: str, of: Sequence[int]
) -> None:
    *given, upstream = inputs
    wanted = dict(zip(of, outputs, strict=True))
    steps.spread(
        f"activate_backward<{c_type(upstream.dtype)}>",
        upstream.size,
        *as_floats(steps, given, 2),
        *as_floats(steps, [upstream]),
        *(flat(wanted.get(0)), flat(wanted.get(1)), upstream.size, _activation_code(kind)),
    )


def _softmax(steps: Steps, inputs: Arrays, outputs: Arrays, *, axis: int, logarithm: bool) -> None:
    with steps.output(outputs[0].swapaxes(axis, -1)) as out:
        arrays = as_floats(steps, [inputs[0].swapaxes(axis, -1), out])
        _by_rows(steps, "softmax", out, *arrays, logarithm=logarithm)


binds("softmax")(partial(_softmax, logarithm=False))
binds("log_softmax")(partial(_softmax, logarithm=True))


@binds("token_losses", "token_losses_backward")
def _cross_entropy(steps: Steps, inputs: Arrays, outputs: Arrays, *, of: Any = None) -> None:
    logits, labels, *upstream = inputs
    logit_floats, upstream_floats = as_floats(steps, [logits, *upstream], 2)
    arguments = logit_floats, flat(steps.dense(labels)), upstream_floats, flat(outputs[0])
    _by_rows(steps, "cross_entropy", logits, *arguments)


@binds("sparse_softmax_cross_entropy", "sparse_softmax_cross_entropy_backward")
def _checked_cross_entropy(steps: Steps, inputs: Arrays, outputs: Arrays) -> None:
    check_extremes(steps, inputs[1], partial(check_labels, classes=inputs[0].shape[-1]))
    _cross_entropy(steps, inputs, outputs)


@binds(ADAMW_STEP.name)
def _adamw_step(
    steps: Steps, inputs: Arrays, outputs: Arrays, *, betas: Sequence[float], eps: float
) -> None:
    parameter, gradient, mean, variance, factors = map(steps.dense, inputs)
    steps.spread(
        f"adamw_step<{c_type(parameter.dtype)}>",
        parameter.size,
        *((parameter, mean, variance), gradient, factors, tuple(outputs), parameter.size),
        *map(float, (*betas, eps)),
    )
