"""Losses, optimizers and learning-rate schedules."""

from ._losses import (
    binary_cross_entropy,
    cross_entropy,
    huber_loss,
    mean_absolute_error,
    mean_squared_error,
    reduce_loss,
    shard_step,
)
from ._optimizers import SGD, AdamW, clip_by_global_norm, clip_by_value, global_norm
from ._schedules import Schedule, constant_schedule, cosine_schedule, linear_schedule

__all__ = [
    "SGD",
    "AdamW",
    "Schedule",
    "binary_cross_entropy",
    "clip_by_global_norm",
    "clip_by_value",
    "constant_schedule",
    "cosine_schedule",
    "cross_entropy",
    "global_norm",
    "huber_loss",
    "linear_schedule",
    "mean_absolute_error",
    "mean_squared_error",
    "reduce_loss",
    "shard_step",
]
