"""TensorFlow's ops, written in ours. A converter takes the attributes, then the inputs."""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ... import _ops
from ..._core import Tensor
from .._node import Symbol
from ._allowance import allowance
from ._messages import Attrs
from ._operands import fixed, known_sizes, known_value

Converter = Callable[..., Any]

_BATCH_NORMS = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
# Within a function, an output is referred to by name. These ops have more than one, and
# we give those listed.
OUTPUT_NAMES = {
    **dict.fromkeys(_BATCH_NORMS, ("y",)),
    "SoftmaxCrossEntropyWithLogits": ("loss", "backprop"),
    "SparseSoftmaxCrossEntropyWithLogits": ("loss", "backprop"),
}

_SAME_ARGUMENTS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(_ops, name.lower())
        for name in (
            *("Abs", "Ceil", "Cos", "Cosh", "Elu", "Equal", "Erf", "Exp", "Expm1", "Floor"),
            *("Greater", "IsFinite", "IsInf", "IsNan", "Less", "Log", "Log1p"),
            *("Reciprocal", "Relu", "Round", "Rsqrt", "Sigmoid", "Sign", "Sin", "Sinh"),
            *("Softmax", "Softplus", "Sqrt", "Square", "Tan", "Tanh"),
        )
    },
    **dict.fromkeys(("Identity", "Snapshot", "EnsureShape", "PlaceholderWithDefault"), lambda x: x),
    **dict.fromkeys(("Add", "AddV2"), _ops.add),
    "Acos": _ops.arccos,
    "AddN": _ops.add_n,
    "Asin": _ops.arcsin,
    "Atan": _ops.arctan,
    "Atan2": _ops.arctan2,
    "ClipByValue": _ops.clip,
    "DivNoNan": lambda x, y: _ops.where(y == 0, 0, x / _ops.where(y == 0, 1, y)),
    "Erfc": lambda x: 1 - _ops.erf(x),
    "FloorDiv": _ops.floor_divide,
    "FloorMod": _ops.remainder,
    "GreaterEqual": _ops.greater_equal,
    "IdentityN": lambda *inputs: inputs,
    "LessEqual": _ops.less_equal,
    "LogSoftmax": _ops.log_softmax,
    "LogicalAnd": _ops.logical_and,
    "LogicalNot": _ops.logical_not,
    "LogicalOr": _ops.logical_or,
    "Mul": _ops.multiply,
    "Neg": _ops.negative,
    "NoOp": lambda: (),
    "NotEqual": _ops.not_equal,
    "OnesLike": _ops.ones_like,
    "Pow": _ops.power,
    "Range": _ops.arange,
    "RealDiv": _ops.divide,
    "Relu6": lambda x: _ops.where(x >= 6, 6, _ops.relu(x)),
    "SelectV2": _ops.where,
    "Selu": lambda x: _ops.elu(x, 1.6732632423543772) * 1.0507009873554805,
    "Softsign": lambda x: x / (_ops.abs(x) + 1),
    "SquaredDifference": lambda x, y: _ops.square(x - y),
    "StopGradient": _ops.stop_gradient,
    "Sub": _ops.subtract,
    "ZerosLike": _ops.zeros_like,
    # At a tie, TensorFlow gives the whole gradient to the first input.
    "Maximum": lambda x, y: _ops.where((x >= y) | (x != x), x, y),
    "Minimum": lambda x, y: _ops.where((x <= y) | (x != x), x, y),
}


def _spend_on_indexes(*lengths: int | None) -> None:
    """Some of our ops make a constant that numbers the positions along an axis."""
    allowance().spend(size=sum(16 * abs(operator.index(each or 0)) for each in lengths))


def _ignoring_attrs(function: Callable[..., Any]) -> Converter:
    return lambda _, *inputs: function(*inputs)


def _reduction(function: Callable[..., Tensor]) -> Converter:
    def convert(attrs: Attrs, x: Tensor, axes: Tensor) -> Tensor:
        return function(x, fixed(axes), keepdims=attrs.get("keep_dims", False)).astype(x.dtype)

    return convert


def _position(function: Callable[..., Tensor]) -> Converter:
    return lambda attrs, x, axis: function(x, fixed(axis)).astype(
        attrs.get("output_type", np.int64)
    )


def _product(first_flag: str, second_flag: str) -> Converter:
    return lambda attrs, a, b: (
        (a.mT if attrs.get(first_flag) else a) @ (b.mT if attrs.get(second_flag) else b)
    )


def _sized(function: Callable[[Tensor, Any], Tensor], x: Tensor, sizes: Tensor) -> Tensor:
    if (value := known_value(sizes)) is not None:
        return function(x, value.tolist())
    result = function(x, sizes)
    if isinstance(result, Symbol):
        result.set_shape(known_sizes(sizes))
    return result


def _shape(attrs: Attrs, x: Tensor) -> Tensor:
    # Size by size, so that those which are known stay known when they are sliced out again.
    sizes = _ops.shape(x).astype(attrs.get("out_type", np.int32))
    if not x.spec.shape or None not in x.shape:
        return sizes
    parts = [sizes[n] if size is None else sizes.dtype.type(size) for n, size in enumerate(x.shape)]
    return _ops.stack(parts)


def _strided_slice(attrs: Attrs, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor) -> Any:
    def flagged(mask: str, position: int) -> bool:
        return bool(attrs.get(f"{mask}_mask", 0) >> position & 1)

    def bound(bounds: Tensor, position: int, *, may_vary: bool = False) -> Any:
        value = known_value(bounds)
        return bounds[position] if value is None and may_vary else fixed(bounds)[position]

    key: list[Any] = []
    for position, step in enumerate(fixed(strides)):
        if flagged("ellipsis", position):
            key.append(...)
        elif flagged("new_axis", position):
            key.append(None)
        elif flagged("shrink_axis", position):
            key.append(bound(begin, position, may_vary=position == 0 and len(strides) == 1))
        else:
            start = None if flagged("begin", position) else bound(begin, position)
            key.append(
                slice(start, None if flagged("end", position) else bound(end, position), step)
            )
    if len(key) == 1 and type(key[0]) is int and x.dtype.kind == "i" and x.ndim == 1:
        sizes = known_sizes(x)
        if sizes and sizes[key[0]] is not None:
            return x.dtype.type(sizes[key[0]])
    return x[tuple(key)]


def _slice(_: Attrs, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    spans = zip(fixed(begin), fixed(size), strict=True)
    return x[tuple(slice(start, None if count == -1 else start + count) for start, count in spans)]


def _parts(count: int) -> int:
    """A number of results, each of which costs an op."""
    allowance().spend(ops=operator.index(count))
    return count


def _gather_nd(_: Attrs, x: Tensor, indices: Tensor) -> Tensor:
    _parts(indices.shape[-1])
    return x[tuple(_ops.unstack(indices, -1))]


def _split_v(_: Attrs, x: Tensor, sizes: Tensor, axis: Tensor) -> list[Tensor]:
    counts = fixed(sizes)
    if -1 in counts[:-1]:
        counts[counts.index(-1)] = x.shape[fixed(axis)] - sum(counts) - 1
    return _ops.split(x, list(itertools.accumulate(counts[:-1])), fixed(axis))


def _gather(attrs: Attrs, x: Tensor, indices: Tensor, axis: Tensor) -> Tensor:
    if attrs.get("batch_dims"):
        raise NotImplementedError("batch_dims is not supported")
    return _ops.take(x, indices, fixed(axis))


def _one_hot(attrs: Attrs, labels: Tensor, depth: Tensor, on: Tensor, off: Tensor) -> Tensor:
    _spend_on_indexes(classes := fixed(depth))
    chosen = _ops.one_hot(labels, classes, np.bool_)
    return _ops.moveaxis(_ops.where(chosen, on, off), -1, attrs.get("axis", -1))


def _einsum(attrs: Attrs, *inputs: Tensor) -> Tensor:
    _spend_on_indexes(*(size for each in inputs for size in each.shape))
    return _ops.einsum(attrs["equation"], *inputs)


def _tile(_: Attrs, x: Tensor, repeats: Tensor) -> Tensor:
    counts = fixed(repeats)
    if None in x.shape:
        _spend_on_indexes(*((size or 0) * n for size, n in zip(x.shape, counts, strict=True)))
    return _ops.tile(x, counts)


def _cumsum(attrs: Attrs, x: Tensor, axis: Tensor) -> Tensor:
    along = fixed(axis) % x.ndim
    turned = _ops.flip(x, along) if attrs.get("reverse") else x
    if attrs.get("exclusive"):
        padded = _ops.pad(turned, [(int(each == along), 0) for each in range(x.ndim)])
        turned = padded[(*[slice(None)] * along, slice(-1))]
    totals = _ops.cumsum(turned, along, x.dtype)
    return _ops.flip(totals, along) if attrs.get("reverse") else totals


def _is_channels_last(attrs: Attrs) -> bool:
    return attrs.get("data_format", "NHWC").endswith("C")


def _per_channel(attrs: Attrs, vector: Tensor, like: Tensor) -> Tensor:
    return vector if _is_channels_last(attrs) else _ops.expand_dims(vector, range(1, like.ndim - 1))


def _spatial(attrs: Attrs, values: list[Any]) -> list[Any]:
    return values[1:-1] if _is_channels_last(attrs) else values[2:]


def _windowed(
    attrs: Attrs, function: Callable[..., Tensor], x: Tensor, *rest: Any, **options: Any
) -> Tensor:
    """One of our channels-first ops, with the node's layout, strides and padding."""
    padding = attrs["padding"].lower()
    if padding == "explicit":
        padding = _spatial(attrs, np.reshape(attrs["explicit_paddings"], (-1, 2)).tolist())
    last = _is_channels_last(attrs)
    x = _ops.moveaxis(x, -1, 1) if last else x
    result = function(
        x, *rest, stride=_spatial(attrs, attrs["strides"]), padding=padding, **options
    )
    return _ops.moveaxis(result, 1, -1) if last else result


def _convolution(attrs: Attrs, x: Tensor, filters: Tensor) -> Tensor:
    """The filters are [*window, in / groups, out]."""
    groups = x.shape[-1 if _is_channels_last(attrs) else 1] // filters.shape[-2]
    dilation = _spatial(attrs, attrs.get("dilations") or [1] * x.ndim)
    weight = _ops.moveaxis(filters, (-1, -2), (0, 1))
    return _windowed(attrs, _ops.conv, x, weight, dilation=dilation, groups=groups)


def _pool(function: Callable[..., Tensor]) -> Converter:
    return lambda attrs, x: _windowed(attrs, function, x, _spatial(attrs, attrs["ksize"]))


def _max_pool(x: Tensor, window: Any, *, padding: Any, stride: Any) -> Tensor:
    _spend_on_indexes(*x.shape, *(() if isinstance(padding, str) else np.ravel(padding).tolist()))
    return _ops.max_pool(x, window, padding=padding, stride=stride)


def _average_pool(x: Tensor, window: Any, **options: Any) -> Tensor:
    # Leaving out the padding takes a constant as large as one channel.
    allowance().spend(size=math.prod(x.shape[2:]) * x.dtype.itemsize)
    return _ops.avg_pool(x, window, count_padding=False, **options)


def _batch_norm(attrs: Attrs, x: Tensor, *vectors: Tensor) -> Tensor:
    if attrs.get("is_training", True):
        raise NotImplementedError("it is in training mode; freeze the model for inference")
    scale, offset, mean, variance = (_per_channel(attrs, vector, x) for vector in vectors)
    normalized = (x - mean) * (scale * _ops.rsqrt(variance + attrs.get("epsilon", 1e-4)))
    return (normalized + offset).astype(x.dtype)


def _sparse_cross_entropy(_: Attrs, logits: Tensor, labels: Tensor) -> list[Tensor]:
    _spend_on_indexes(logits.shape[-1])
    targets = _ops.one_hot(labels, _ops.extent(logits, [-1]), logits.dtype)
    return [_ops.sparse_softmax_cross_entropy(logits, labels), _ops.softmax(logits) - targets]


CONVERTERS: dict[str, Converter] = {
    **{name: _ignoring_attrs(function) for name, function in _SAME_ARGUMENTS.items()},
    **{
        name: _reduction(getattr(_ops, name.lower()))
        for name in ("All", "Any", "Max", "Mean", "Min", "Prod", "Sum")
    },
    **dict.fromkeys(("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), _product("adj_x", "adj_y")),
    **dict.fromkeys(("Conv2D", "Conv3D"), _convolution),
    **dict.fromkeys(_BATCH_NORMS, _batch_norm),
    **dict.fromkeys(("MaxPool", "MaxPool3D"), _pool(_max_pool)),
    **dict.fromkeys(("AvgPool", "AvgPool3D"), _pool(_average_pool)),
    "ArgMax": _position(_ops.argmax),
    "ArgMin": _position(_ops.argmin),
    "BiasAdd": lambda attrs, x, bias: x + _per_channel(attrs, bias, x),
    "BroadcastTo": lambda _, x, sizes: _sized(_ops.broadcast_to, x, sizes),
    "Cast": lambda attrs, x: x.astype(attrs["DstT"]),
    "ConcatV2": lambda _, *inputs: _ops.concatenate(inputs[:-1], fixed(inputs[-1])),
    "Cumsum": _cumsum,
    "DepthwiseConv2dNative": lambda attrs, x, filters: _convolution(
        attrs, x, filters.reshape(*filters.shape[:2], 1, -1)
    ),
    "Einsum": _einsum,
    "ExpandDims": lambda _, x, axis: _ops.expand_dims(x, fixed(axis)),
    "Fill": lambda _, sizes, value: _sized(_ops.broadcast_to, value, sizes),
    "GatherNd": _gather_nd,
    "GatherV2": _gather,
    "LeakyRelu": lambda attrs, x: _ops.leaky_relu(x, attrs.get("alpha", 0.2)),
    "MatMul": _product("transpose_a", "transpose_b"),
    "OneHot": _one_hot,
    "Pack": lambda attrs, *inputs: _ops.stack(inputs, attrs.get("axis", 0)),
    "Pad": lambda _, x, widths: _ops.pad(x, fixed(widths)),
    "PadV2": lambda _, x, widths, value: _ops.pad(x, fixed(widths), constant_values=fixed(value)),
    "Rank": lambda _, x: np.int32(x.ndim),
    "Reshape": lambda _, x, sizes: _sized(_ops.reshape, x, sizes),
    "ReverseV2": lambda _, x, axes: _ops.flip(x, fixed(axes)),
    "Select": lambda _, mask, x, y: _ops.where(
        _ops.expand_dims(mask, range(mask.ndim, x.ndim)), x, y
    ),
    "Shape": _shape,
    "Size": lambda attrs, x: _ops.astype(_ops.extent(x), attrs.get("out_type", np.int32)),
    "Slice": _slice,
    "SoftmaxCrossEntropyWithLogits": lambda _, logits, targets: [
        -_ops.sum(targets * _ops.log_softmax(logits), -1),
        _ops.softmax(logits) - targets,
    ],
    "SparseSoftmaxCrossEntropyWithLogits": _sparse_cross_entropy,
    "Split": lambda attrs, axis, x: _ops.split(x, _parts(attrs["num_split"]), fixed(axis)),
    "SplitV": _split_v,
    "Squeeze": lambda attrs, x: _ops.squeeze(x, attrs.get("squeeze_dims") or None),
    "StridedSlice": _strided_slice,
    "Tile": _tile,
    "Transpose": lambda _, x, axes: _ops.transpose(x, fixed(axes)),
    "Unpack": lambda attrs, x: [
        _ops.moveaxis(x, attrs.get("axis", 0), 0)[n] for n in range(_parts(attrs["num"]))
    ],
}
