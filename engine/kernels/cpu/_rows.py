"""Layers that treat each token's row by itself, and their gradients. A task is a row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ... import _ops
from ..._core import Arrays, Step, kernel
from ..._ops import QUANTIZED_ROWS
from ._encodings import StoredRow, decode_row
from ._layouts import is_dense, is_index, row_stride, scale_layout, weight_type
from ._threads._launch import Argument, NativeStep, launch
from .jit._compiler import Kernel
from .jit._math import exp, normal_cdf, sigmoid

if TYPE_CHECKING:
    from .jit._code import Code
    from .jit._values import Pointer, Value


def launch_rows(emitter: Kernel, like: np.ndarray, arguments: Sequence[Argument]) -> NativeStep:
    """The kernel's first argument is the length of a row of `like`."""
    width = like.shape[-1] if like.ndim else 1
    return launch(emitter, [width, *arguments], tasks=like.size // width, work=4 * like.size)


def _emit_embedding(code: Code, dtype: str) -> None:
    width, count = code.integers(2)
    table, ids, (addend, out) = code.pointer(dtype), code.pointer("int64"), code.pointers(2)
    with code.loop(code.start, code.stop) as row:
        index = ids.load(row)
        is_valid = (index >= 0) & (index < count)
        source = table + code.select(is_valid, index, 0) * width

        def copy(i: Value, lanes: int) -> None:
            value = code.variable(code.select(is_valid, source.load(i, lanes), math.nan))
            with code.when(addend.address.differs(0)):
                value.add(addend.load(row * width + i, lanes))
            out.store(row * width + i, value.get())

        code.sweep(0, width, copy)


@kernel(_ops.EMBEDDING, "cpu")
def _bind_embedding(inputs: Arrays, outputs: Arrays) -> Step | None:
    (table, ids, *addend), (out,) = inputs, outputs
    if not ((dtype := weight_type(table)) and is_index(ids) and is_dense(out, *addend)):
        return None
    arguments = [len(table), table, ids, addend[0] if addend else None, out]
    return launch_rows((_emit_embedding, dtype), out, arguments)


def _emit_quantized_rows(code: Code, encoding: str, scale_type: str) -> None:
    width, count, stride, scale_stride, scale_rows, shift = code.integers(6)
    table, ids, out = code.pointer("uint8"), code.pointer("int64"), code.pointer()
    scales = code.pointer(scale_type) if scale_type else None
    with code.loop(code.start, code.stop) as row:
        index, result = ids.load(row), out + row * width
        with code.either((index >= 0) & (index < count)) as (valid, invalid):
            with valid:
                own_scales = scales and scales + index // scale_rows * scale_stride
                stored = StoredRow(table + index * stride, own_scales, 0, shift)
                decode_row(code, encoding, stored, width, result)
            with invalid, code.loop(0, width) as i:
                result.store(i, code.value(math.nan))


@kernel(QUANTIZED_ROWS, "cpu")
def bind_quantized_rows(
    inputs: Arrays, outputs: Arrays, *, encoding: str, block: Sequence[int] | None = None
) -> NativeStep | None:
    (table, ids, *scales), (out,) = inputs, outputs
    layout = scale_layout(table, scales[0] if scales else None, encoding, block)
    if not (layout and table.strides[1] == 1 and is_index(ids) and is_dense(out)):
        return None
    arguments = [len(table), table.strides[0], *layout[1:], table, ids, out, *scales]
    return launch_rows((_emit_quantized_rows, encoding, layout.dtype), out, arguments)


def _moments(
    code: Code, x: Pointer, width: Value, epsilon: Value, centered: bool
) -> tuple[Value, Value]:
    """A row's mean (0 if not `centered`), and the factor that gives it a mean square of 1."""
    count = code.to_real(width)
    mean = code.reduce(width, x.load) / count if centered else code.value(0.0)

    def square(i: Value, lanes: int) -> Value:
        deviation = x.load(i, lanes) - mean
        return deviation * deviation

    return mean, 1.0 / code.sqrt(code.reduce(width, square) / count + epsilon)


def _emit_normalize(code: Code, dtype: str, centered: bool, has_bias: bool) -> None:
    (width, stride), epsilon, (rows, results) = code.integers(2), code.real(), code.pointers(2)
    weight, bias = code.pointer(dtype), code.pointer(dtype) if has_bias else None
    with code.loop(code.start, code.stop) as row:
        x, out = rows + row * stride, results + row * width
        mean, factor = _moments(code, x, width, epsilon, centered)

        def scale(i: Value, lanes: int) -> None:
            scaled = (x.load(i, lanes) - mean) * factor * weight.load(i, lanes)
            out.store(i, scaled + bias.load(i, lanes) if bias else scaled)

        code.sweep(0, width, scale)


@kernel(_ops.NORMALIZE, "cpu")
def _bind_normalize(
    inputs: Arrays, outputs: Arrays, *, centered: bool, epsilon: float
) -> Step | None:
    (x, *parameters), (out,) = inputs, outputs
    if not ((dtype := weight_type(*parameters)) and (stride := row_stride(x)) and is_dense(out)):
        return None
    emitter = (_emit_normalize, dtype, centered, len(parameters) == 2)
    return launch_rows(emitter, x, [stride, float(epsilon), x, out, *parameters])


def _emit_normalize_backward(code: Code, dtype: str, centered: bool) -> None:
    width, epsilon, pointers = code.integer(), code.real(), code.pointers(3)
    weight, count = code.pointer(dtype), code.to_real(width)
    with code.loop(code.start * width, code.stop * width, width) as offset:
        x, upstream, out = (pointer + offset for pointer in pointers)
        mean, factor = _moments(code, x, width, epsilon, centered)

        def unit(i: Value, lanes: int) -> Value:
            return (x.load(i, lanes) - mean) * factor

        def pull(i: Value, lanes: int) -> Value:
            return upstream.load(i, lanes) * weight.load(i, lanes)

        along = code.reduce(width, lambda i, lanes: pull(i, lanes) * unit(i, lanes)) / count
        shift = code.reduce(width, pull) / count if centered else 0.0
        code.sweep(
            0, width, lambda i, n: out.store(i, (pull(i, n) - shift - unit(i, n) * along) * factor)
        )


@kernel("normalize_backward", "cpu")
def _bind_normalize_backward(
    inputs: Arrays, outputs: Arrays, *, centered: bool, epsilon: float, **_: Any
) -> Step | None:
    (x, weight, *_bias, upstream), (out,) = inputs, outputs
    if not ((dtype := weight_type(weight)) and is_dense(x, upstream, out)):
        return None
    emitter = (_emit_normalize_backward, dtype, centered)
    return launch_rows(emitter, x, [float(epsilon), x, upstream, out, weight])


def _gate(x: Value, kind: str) -> tuple[Value, Value]:
    """The activation is x times the first value. The second is the first's derivative."""
    if kind == "relu":
        return x.code.select(x > 0.0, 1.0, 0.0), x.code.value(0.0)
    if kind == "gelu":
        return normal_cdf(x), exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    if kind == "silu":
        gate = sigmoid(x)
        return gate, gate * (1.0 - gate)
    if kind == "gelu_sigmoid":
        gate = sigmoid(x * _ops.GELU_SIGMOID_SCALE)
        return gate, gate * (1.0 - gate) * _ops.GELU_SIGMOID_SCALE
    linear, cubic = 2 * _ops.GELU_SCALE, 2 * _ops.GELU_SCALE * _ops.GELU_CUBIC
    gate = sigmoid(x * (x * x * cubic + linear))
    return gate, gate * (1.0 - gate) * (x * x * (3 * cubic) + linear)


def _emit_activate(code: Code, kind: str, factor: str, is_limited: bool) -> None:
    """The `factor` is in rows "apart", "interleaved" with the gates, or "absent"."""
    (width, *strides), limit, (*sources, results) = code.integers(3), code.real(), code.pointers(3)
    with code.loop(code.start, code.stop) as row:
        gates, ups = (each + row * stride for each, stride in zip(sources, strides, strict=True))

        def body(i: Value, lanes: int) -> None:
            if factor == "interleaved":
                pairs = gates.load(2 * i, 2 * lanes)
                x, up = (pairs.shuffle(pairs, range(first, 2 * lanes, 2)) for first in (0, 1))
            else:
                x, up = gates.load(i, lanes), ups.load(i, lanes) if factor == "apart" else 1.0
            if is_limited:
                x, up = code.minimum(limit, x), code.maximum(-limit, code.minimum(limit, up)) + 1.0
            results.store(row * width + i, x * _gate(x, kind)[0] * up)

        code.sweep(0, width, body)


def _emit_activate_backward(code: Code, kind: str, is_gated: bool) -> None:
    width, sources = code.integer(), code.pointers(1 + is_gated)
    upstream, outs = code.pointer(), code.pointers(1 + is_gated)

    def body(i: Value, lanes: int) -> None:
        x, pull = sources[0].load(i, lanes), upstream.load(i, lanes)
        gate, slope = _gate(x, kind)
        if is_gated:
            outs[1].store(i, pull * x * gate)
            pull = pull * sources[1].load(i, lanes)
        outs[0].store(i, pull * (gate + x * slope))

    code.sweep(code.start * width, code.stop * width, body)


@kernel(_ops.ACTIVATE, "cpu")
@kernel(_ops.GATED, "cpu")
def _bind_activate(
    inputs: Arrays, outputs: Arrays, *, kind: str, interleaved: bool = False, limit: float = 0.0
) -> Step | None:
    gate, up, (out,) = inputs[0], inputs[-1], outputs
    strides = row_stride(gate), row_stride(up)
    if not (all(strides) and is_dense(out)):
        return None
    factor = "apart" if len(inputs) == 2 else "absent"
    if gate.shape != out.shape:
        factor, up = "interleaved" if interleaved else "apart", gate[..., out.shape[-1] :]
    emitter = (_emit_activate, kind, factor, bool(limit))
    return launch_rows(emitter, out, [*strides, float(limit), gate, up, out])


@kernel("activate_backward", "cpu")
def _bind_activate_backward(inputs: Arrays, outputs: Arrays, *, kind: str, **_: Any) -> Step | None:
    if not is_dense(*inputs, *outputs):
        return None
    emitter = (_emit_activate_backward, kind, len(outputs) == 2)
    return launch_rows(emitter, inputs[0], [*inputs, *outputs])


def _emit_rope(code: Code, interleaved: bool) -> None:
    (width, stride, size, head_size), direction = code.integers(4), code.real()
    rows, rotations, results = code.pointers(3)
    half = size // 2
    with code.loop(code.start, code.stop) as row, code.loop(0, width, head_size) as head:
        x, out = rows + row * stride + head, results + row * width + head
        rotation = rotations + row * size

        def turn(i: Value, lanes: int) -> None:
            cos, sin = rotation.load(i, lanes), rotation.load(half + i, lanes) * direction
            if interleaved and lanes > 1:
                pairs = x.load(2 * i, 2 * lanes)
                a, b = (pairs.shuffle(pairs, range(first, 2 * lanes, 2)) for first in (0, 1))
                order = [lane + side for lane in range(lanes) for side in (0, lanes)]
                out.store(2 * i, (a * cos - b * sin).shuffle(b * cos + a * sin, order))
            else:
                first, second = (2 * i, 2 * i + 1) if interleaved else (i, half + i)
                a, b = x.load(first, lanes), x.load(second, lanes)
                out.store(first, a * cos - b * sin)
                out.store(second, b * cos + a * sin)

        code.sweep(0, half, turn)
        code.sweep(size, head_size, lambda i, lanes: out.store(i, x.load(i, lanes)))


@kernel(_ops.ROPE, "cpu")
@kernel("rope_backward", "cpu")
def _bind_rope(
    inputs: Arrays, outputs: Arrays, *, interleaved: bool = False, head_size: int = 0, **_: Any
) -> Step | None:
    """The gradient is the upstream one, turned back."""
    (x, rotation, *upstream), (out,) = inputs, outputs
    source, direction = (upstream[0], -1.0) if upstream else (x, 1.0)
    if not ((stride := row_stride(source)) and is_dense(rotation, out)):
        return None
    size = rotation.shape[-1]
    arguments = [stride, size, head_size or size, direction, source, rotation, out]
    return launch_rows((_emit_rope, interleaved), x, arguments)


def _emit_token_losses(code: Code, is_backward: bool) -> None:
    width, rows, labels = code.integer(), code.pointer(), code.pointer("int64")
    results, upstream, upstream_stride = code.pointer(), code.pointer(), code.integer()
    with code.loop(code.start, code.stop) as row:
        logits, label = rows + row * width, labels.load(row)
        is_valid = (label >= 0) & (label < width)
        label = code.select(is_valid, label, 0)
        top = code.select(
            is_valid, code.reduce(width, logits.load, code.maximum, -math.inf), math.nan
        )
        if not is_backward:
            total = code.reduce(width, lambda i, lanes: exp(logits.load(i, lanes) - top))
            results.store(row, code.intrinsic("log", total) - (logits.load(label) - top))
        else:
            out, pull = results + row * width, upstream.load(row * upstream_stride)
            factor = pull / exponentiate(code, logits, out, width, top)
            code.sweep(0, width, lambda i, lanes: out.store(i, out.load(i, lanes) * factor))
            out.store(label, out.load(label) - pull)


def exponentiate(code: Code, x: Pointer, out: Pointer, count: Value, top: Value) -> Value:
    """Stores exp(x - top), and returns its sum."""

    def term(i: Value, lanes: int) -> Value:
        weight = exp(x.load(i, lanes) - top)
        out.store(i, weight)
        return weight

    return code.reduce(count, term)


@kernel(_ops.TOKEN_LOSSES, "cpu")
@kernel("token_losses_backward", "cpu")
def _bind_token_losses(inputs: Arrays, outputs: Arrays, **_: Any) -> Step | None:
    logits, labels, *upstream = inputs
    pulls = upstream[0] if upstream else None
    is_uniform = pulls is not None and not any(pulls.strides)  # as the gradient of a sum is
    if not (is_dense(logits, *outputs) and is_index(labels)):
        return None
    if pulls is not None and not (pulls.dtype == logits.dtype if is_uniform else is_dense(pulls)):
        return None
    arguments = [logits, labels, *outputs, pulls, 0 if is_uniform else 1]
    return launch_rows((_emit_token_losses, bool(upstream)), logits, arguments)
