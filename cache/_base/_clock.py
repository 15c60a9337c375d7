"""Noticing that the wall clock has jumped, by setting it beside one that cannot."""

import time

_STEADY = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)  # both count sleep where they run
_TOLERANCE_SECONDS = 0.01

_booted = 0.0


def boot_time() -> float:
    """When the machine started, by the wall clock. It changes only with a jump or a restart."""
    global _booted
    for _ in range(3):
        before = time.clock_gettime(_STEADY)
        booted = time.time() - before
        if abs(booted - _booted) < _TOLERANCE_SECONDS / 2:
            break
        if time.clock_gettime(_STEADY) - before < _TOLERANCE_SECONDS / 10:  # else we were held up
            _booted = booted
            break
    return _booted


def set_back_since(booted: float) -> float:
    """By how many seconds the clock has been set back since `boot_time` gave that."""
    jump = booted - boot_time()
    return jump if jump > _TOLERANCE_SECONDS else 0.0
