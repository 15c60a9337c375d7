"""Softmax and cross-entropy."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._core import (
    FLOAT32,
    Arrays,
    Call,
    DType,
    Op,
    Shape,
    Step,
    Tensor,
    accumulator,
    apply,
    as_axes,
    as_tensor,
    kernel,
    register_op,
    require_float,
    require_indices,
    sharpen,
    widen,
)
from .._arrays import arange, expand_dims, extent, stop_gradient, sum, take_along_axis
from .._elementwise import astype, exp, log
from .._formulas import formula_op

_BLOCK_ELEMENTS = 2**16  # several passes over a block of this size stay in the cache


def _shifted(x: np.ndarray, axis: int, out: np.ndarray | None = None) -> np.ndarray:
    x = widen(x)
    return np.subtract(x, x.max(axis, keepdims=True, initial=-np.inf), out=out)


def _softmax(x: np.ndarray, *, axis: int, out: np.ndarray | None = None) -> np.ndarray:
    result = _shifted(x, axis, out)
    np.exp(result, out=result)
    result /= result.sum(axis, keepdims=True)
    return result


def _log_softmax(x: np.ndarray, *, axis: int) -> np.ndarray:
    shifted = _shifted(x, axis)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _shape_with_axis(x: Shape, *, axis: int) -> Shape:
    as_axes(axis, len(x))
    return x


def _softmax_backward(probabilities: Tensor, upstream: Tensor, axis: int) -> Tensor:
    return probabilities * (upstream - sum(upstream * probabilities, axis, keepdims=True))


def _log_softmax_gradient(call: Call, upstream: Tensor) -> list[Tensor]:
    return [upstream - exp(call.outputs[0]) * sum(upstream, call.attrs["axis"], keepdims=True)]


SOFTMAX = register_op(
    Op(
        "softmax",
        _softmax,
        _shape_with_axis,
        require_float,
        lambda call, upstream: [_softmax_backward(call.outputs[0], upstream, call.attrs["axis"])],
        inputs=("x",),
    )
)
LOG_SOFTMAX = register_op(
    Op("log_softmax", _log_softmax, _shape_with_axis, require_float, _log_softmax_gradient, ("x",))
)


def softmax(x: Any, axis: int = -1) -> Tensor:
    """exp(x), scaled to sum to 1 along `axis`."""
    return apply(SOFTMAX, x, axis=axis)


def log_softmax(x: Any, axis: int = -1) -> Tensor:
    """log(softmax(x)), without underflow."""
    return apply(LOG_SOFTMAX, x, axis=axis)


def one_hot(labels: Any, classes: Any, dtype: Any = FLOAT32) -> Tensor:
    """A new last axis that is 1 at each label and 0 elsewhere."""
    labels = as_tensor(labels)
    require_indices(labels.dtype)
    return astype(expand_dims(labels, -1) == arange(classes), dtype)


def check_labels(labels: np.ndarray, classes: int) -> None:
    if (wrong := labels[(labels < 0) | (labels >= classes)]).size:
        raise ValueError(
            f"label {wrong[0]} is outside the {classes} classes; "
            "to leave an example out, give it any valid label and a weight of 0"
        )


def _cross_entropy(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    check_labels(labels, logits.shape[-1])
    shifted = _shifted(logits, -1)
    chosen = np.take_along_axis(shifted, labels[..., None].astype(np.intp), -1)[..., 0]
    return np.log(np.exp(shifted, out=shifted).sum(-1)) - chosen


def _cross_entropy_backward(
    logits: np.ndarray, labels: np.ndarray, upstream: np.ndarray, out: np.ndarray | None = None
) -> np.ndarray:
    check_labels(labels, logits.shape[-1])
    result = _softmax(logits, axis=-1, out=out)
    result[(*np.indices(labels.shape, sparse=True), labels)] -= 1
    result *= widen(upstream)[..., None]
    return result


def _loss_dtype(logits: DType, labels: DType, *upstream: DType) -> DType:
    require_indices(labels)
    return require_float(logits, *upstream)


def _loss_shape(logits: Shape, labels: Shape) -> Shape:
    if not logits:
        raise ValueError("the logits need a last axis of classes")
    return sharpen(logits[:-1], labels)


def _backward_gradient(call: Call, outer: Tensor) -> list[Tensor | None]:
    logits, labels, upstream = call.inputs
    probabilities = softmax(logits)
    errors = probabilities - one_hot(labels, extent(logits, [-1]), logits.dtype)
    by_logits = _softmax_backward(probabilities, outer * expand_dims(upstream, -1), -1)
    return [by_logits, None, sum(outer * errors, -1)]


CROSS_ENTROPY = register_op(
    Op(
        "sparse_softmax_cross_entropy",
        _cross_entropy,
        _loss_shape,
        _loss_dtype,
        lambda call, upstream: [apply(CROSS_ENTROPY_BACKWARD, *call.inputs, upstream), None],
        inputs=("logits", "labels"),
    )
)
CROSS_ENTROPY_BACKWARD = register_op(
    Op(
        "sparse_softmax_cross_entropy_backward",
        _cross_entropy_backward,
        dtype=_loss_dtype,
        gradient=_backward_gradient,
        inputs=("logits", "labels", "upstream"),
    )
)


def _row_blocks(*arrays: np.ndarray) -> Iterator[list[np.ndarray]]:
    """The arrays cut into the same runs of rows, sized by the first, a matrix."""
    rows = max(1, _BLOCK_ELEMENTS // max(1, arrays[0].shape[1]))
    for start in range(0, len(arrays[0]), rows):
        yield [array[start : start + rows] for array in arrays]


@kernel(CROSS_ENTROPY, "cpu")
def _bind_cross_entropy(inputs: Arrays, outputs: Arrays) -> Step | None:
    def step() -> None:
        for logits, labels, losses in _row_blocks(*inputs, *outputs):
            losses[...] = _cross_entropy(logits, labels)

    return step if inputs[0].ndim == 2 else None


@kernel(CROSS_ENTROPY_BACKWARD, "cpu")
def _bind_cross_entropy_backward(inputs: Arrays, outputs: Arrays) -> Step | None:
    def step() -> None:
        for block in _row_blocks(*inputs, *outputs):
            _cross_entropy_backward(*block)

    logits = inputs[0]
    return step if logits.ndim == 2 and accumulator(logits.dtype) == logits.dtype else None


def sparse_softmax_cross_entropy(logits: Any, labels: Any) -> Tensor:
    """For each row of `logits`, logsumexp(row) - row[label]."""
    logits, labels = as_tensor(logits), as_tensor(labels)
    shape = logits.spec.shape
    if shape is None or len(shape) <= 2 or None in shape or labels.spec.shape != shape[:-1]:
        return apply(CROSS_ENTROPY, logits, labels)
    rows = logits.reshape(labels.size, shape[-1])
    return apply(CROSS_ENTROPY, rows, labels.reshape(labels.size)).reshape(labels.shape)


def _token_losses(logits: Tensor, labels: Tensor) -> Tensor:
    shifted = logits - stop_gradient(logits.max(-1, keepdims=True))
    chosen = take_along_axis(shifted, labels[..., None], axis=-1)[..., 0]
    return log(exp(shifted).sum(-1)) - chosen


TOKEN_LOSSES = formula_op(
    "token_losses",
    _token_losses,
    shape=lambda logits, labels: sharpen(logits[:-1], labels),
    fused_gradients=[0],
)


def token_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy that keeps no probabilities, which are as large as the logits.

    The caller checks the labels: a kernel answers a bad one with NaN.
    """
    return apply(TOKEN_LOSSES, logits, labels)
