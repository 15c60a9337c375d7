"""Losses, and the reductions that turn per-example losses into one number."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from .. import _ops
from .._core import Packed, Tensor, as_tensor, is_compatible
from .._ops import as_float

_REDUCTIONS = ("auto", "none", "sum", "sum_over_batch_size")
_in_shard = ContextVar("in_shard", default=False)


@contextmanager
def shard_step() -> Iterator[None]:
    """Marks code that sees one shard of a batch, where averaging over the batch would be wrong."""
    token = _in_shard.set(True)
    try:
        yield
    finally:
        _in_shard.reset(token)


def reduce_loss(losses: Any, *, weights: Any = None, reduction: str = "auto") -> Tensor:
    """Weight per-example losses, then reduce them.

    "none" keeps them, "sum" adds them, and "sum_over_batch_size" (or "auto") divides that sum by
    their number, not by the total weight.
    """
    if reduction not in _REDUCTIONS:
        raise ValueError(f"unknown reduction {reduction!r}; use one of {', '.join(_REDUCTIONS)}")
    losses = as_float(losses)
    if weights is not None:
        weights = _ops.astype(weights, losses.dtype)
        # Weights go with the leading axes: one per example, whatever each example's shape.
        spread = _ops.expand_dims(weights, range(weights.ndim, losses.ndim))
        losses = losses * _ops.broadcast_like(spread, losses)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return _ops.sum(losses)
    if _in_shard.get() or isinstance(losses, Packed):
        raise ValueError(
            f"reduction {reduction!r} would divide by the size of one shard; "
            "use 'sum' or 'none', and divide by the global batch size"
        )
    return _ops.sum(losses) if 0 in (losses.spec.shape or ()) else _ops.mean(losses)


def cross_entropy(
    logits: Any, labels: Any, *, weights: Any = None, reduction: str = "auto"
) -> Tensor:
    """Softmax cross-entropy of `logits` [..., classes] against integer `labels` [...]."""
    losses = _ops.sparse_softmax_cross_entropy(logits, labels)
    return reduce_loss(losses, weights=weights, reduction=reduction)


def _errors(predictions: Any, targets: Any) -> Tensor:
    predictions = as_float(predictions)
    return predictions - _matching(targets, predictions)


def _matching(targets: Any, predictions: Tensor) -> Tensor:
    targets = _ops.astype(as_tensor(targets, predictions.dtype), predictions.dtype)
    if not is_compatible(targets.spec.shape, predictions.spec.shape):
        # Broadcasting [n] against [n,1] would silently compare every pair.
        raise ValueError(f"the targets are {targets.spec}, but the predictions {predictions.spec}")
    return targets


def binary_cross_entropy(
    logits: Any, targets: Any, *, weights: Any = None, reduction: str = "auto"
) -> Tensor:
    """Cross-entropy of sigmoid(logits) against probabilities of the same shape."""
    logits = as_float(logits)
    losses = _ops.softplus(logits) - logits * _matching(targets, logits)
    return reduce_loss(losses, weights=weights, reduction=reduction)


def mean_squared_error(
    predictions: Any, targets: Any, *, weights: Any = None, reduction: str = "auto"
) -> Tensor:
    """The squared differences, reduced."""
    losses = _ops.square(_errors(predictions, targets))
    return reduce_loss(losses, weights=weights, reduction=reduction)


def mean_absolute_error(
    predictions: Any, targets: Any, *, weights: Any = None, reduction: str = "auto"
) -> Tensor:
    """The absolute differences, reduced."""
    losses = _ops.abs(_errors(predictions, targets))
    return reduce_loss(losses, weights=weights, reduction=reduction)


def huber_loss(
    predictions: Any,
    targets: Any,
    *,
    delta: float = 1.0,
    weights: Any = None,
    reduction: str = "auto",
) -> Tensor:
    """Half the squared difference up to `delta`, and growing linearly beyond it."""
    distance = _ops.abs(_errors(predictions, targets))
    losses = _ops.where(distance < delta, distance * distance * 0.5, (distance - delta / 2) * delta)
    return reduce_loss(losses, weights=weights, reduction=reduction)
