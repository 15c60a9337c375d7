"""Learning-rate schedules: functions from the number of steps taken so far to a rate."""

import math
from collections.abc import Callable
from typing import Any

from .. import _ops
from .._core import FLOAT64, Tensor

Schedule = Callable[[Any], Tensor]


def _with_warmup(peak: float, warmup_steps: int, afterwards: Callable[[Tensor], Any]) -> Schedule:
    if not peak >= 0 or warmup_steps < 0:
        raise ValueError(f"the rate ({peak}) and warmup_steps ({warmup_steps}) must be 0 or more")

    def schedule(step: Any) -> Tensor:
        step = _ops.astype(step, FLOAT64)
        rising = step * (peak / max(1, warmup_steps))
        return _ops.where(step < warmup_steps, rising, afterwards(step - warmup_steps))

    return schedule


def _decay(
    remaining: Callable[[Tensor], Tensor], peak: float, steps: int, warmup_steps: int, end: float
) -> Schedule:
    if steps < max(1, warmup_steps):
        raise ValueError(f"steps is {steps}; it must be at least 1, and include the warm-up")

    def afterwards(step: Tensor) -> Tensor:
        progress = _ops.minimum(step / max(1, steps - warmup_steps), 1)
        return remaining(progress) * (peak - end) + end

    return _with_warmup(peak, warmup_steps, afterwards)


def constant_schedule(rate: float, *, warmup_steps: int = 0) -> Schedule:
    """A rate that rises from 0 over the warm-up, and then stays."""
    return _with_warmup(rate, warmup_steps, lambda step: rate)


def linear_schedule(
    peak: float, steps: int, *, warmup_steps: int = 0, end: float = 0.0
) -> Schedule:
    """A rate that rises from 0 to `peak`, then falls in a straight line to `end` at `steps`."""
    return _decay(lambda progress: 1 - progress, peak, steps, warmup_steps, end)


def cosine_schedule(
    peak: float, steps: int, *, warmup_steps: int = 0, end: float = 0.0
) -> Schedule:
    """A rate that rises from 0 to `peak`, then falls along half a cosine to `end` at `steps`."""
    return _decay(lambda part: (_ops.cos(part * math.pi) + 1) / 2, peak, steps, warmup_steps, end)
