"""Checks on what callers pass."""

import operator
from typing import Any


def whole_number(name: str, value: Any, *, at_least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; set it to a whole number") from None
    if number < at_least:
        raise ValueError(f"{name} is {value!r}; set it to {at_least} or more")
    return number
