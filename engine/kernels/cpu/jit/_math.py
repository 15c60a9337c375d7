"""Float32 functions made of plain vector arithmetic, where libm would go one lane at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._values import Value

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float32's low bits
_LN2_HIGH = 355 / 512  # few bits, so that multiples of it are exact


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Coefficients run from the constant upward."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def exp(x: Value) -> Value:
    """Within 2 ulp. Results below the smallest normal number are 0: subnormals are slow."""
    code = x.code
    bounded = code.minimum(89.0, code.maximum(-87.3, x))
    rounded = bounded * math.log2(math.e) + _ROUNDER
    power = rounded - _ROUNDER
    rest = bounded - power * _LN2_HIGH - power * (math.log(2) - _LN2_HIGH)
    series = _polynomial(rest, [1 / math.factorial(n) for n in range(8)])
    # 2**128 is no float32, so the last doubling is a multiplication of its own.
    is_top = power > 127.0
    scale = code.from_bits((code.bits(code.minimum(rounded, _ROUNDER + 127)) + 127) << 23)
    return code.select(x < -87.3, 0.0, code.select(is_top, series + series, series) * scale)


def exp_of_negative(x: Value) -> Value:
    """As `exp`, in fewer instructions, where x is at most 0. It is within 3e-7 of the result."""
    code = x.code
    rounded = x * math.log2(math.e) + _ROUNDER
    power = rounded - _ROUNDER
    rest = x - power * _LN2_HIGH - power * (math.log(2) - _LN2_HIGH)
    series = _polynomial(rest, [1 / math.factorial(n) for n in range(7)])
    return code.select(x < -87.0, 0.0, series * code.from_bits((code.bits(rounded) + 127) << 23))


def sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + exp(-x))


def softplus(x: Value) -> Value:
    """Its logarithm is a series in t / (2 + t), which is at most a third."""
    small = exp(-x.code.absolute(x))
    ratio = small / (small + 2.0)
    series = _polynomial(ratio * ratio, [2 / (2 * n + 1) for n in range(8)])
    return x.code.maximum(0.0, x) + ratio * series


def tanh(x: Value) -> Value:
    code = x.code
    near_zero = x * _polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    elsewhere = code.intrinsic("copysign", 1.0 - 2.0 / (exp(code.absolute(x) * 2.0) + 1.0), x)
    return code.select(code.absolute(x) < 0.3, near_zero, elsewhere)


def normal_cdf(x: Value) -> Value:
    """Within 3e-7, by formula 7.1.26 of Abramowitz and Stegun."""
    code = x.code
    t = 1.0 / (1.0 + code.absolute(x) * (0.3275911 / math.sqrt(2)))
    series = _polynomial(t, [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    tail = t * series * exp(x * x * -0.5) * 0.5
    return code.select(x < 0.0, tail, 1.0 - tail)
