"""Activations of a product's results. GELU would otherwise take a tenth of a small model's time."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from .._rows import _gate
from ..jit._math import _polynomial

if TYPE_CHECKING:
    from ..jit._values import Value


class _Fit(NamedTuple):
    """The normal CDF less a half, as x times a ratio of polynomials in x squared."""

    reach: float
    numerator: tuple[float, ...]
    denominator: tuple[float, ...] = ()


_CLOSE = _Fit(  # GELU is within 1e-6, most of which is float32's rounding
    5.5,
    (0.39894214, 0.03488445, 0.0047444804, 0.00017990427, 6.4783208e-06, 2.2240132e-08),
    (1.0, 0.2541071, 0.029246984, 0.0019465467, 7.747413e-05, 1.1920687e-06),
)
_ROUGH = _Fit(  # within 3e-4, which the rounding to bytes dwarfs
    4.0,
    (
        *(0.39818522, -0.064868234, 0.008876282, -0.0008315495),
        *(4.9489787e-05, -1.6657358e-06, 2.3943082e-08),
    ),
)


def activated(x: Value, kind: str, is_rough: bool) -> Value:
    if kind != "gelu":
        return x * _gate(x, kind)[0]
    code, fit = x.code, _ROUGH if is_rough else _CLOSE
    floored = code.maximum(-fit.reach, x)
    bounded = code.minimum(fit.reach, floored)
    ratio = _polynomial(bounded * bounded, fit.numerator)
    if fit.denominator:
        ratio = ratio / _polynomial(bounded * bounded, fit.denominator)
    return floored * (bounded * ratio + 0.5)
