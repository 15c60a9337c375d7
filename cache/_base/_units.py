"""Sizes and durations, read as people type them."""

import math
import re
from decimal import Decimal

_MAX_CHARACTERS, _MAX_SIZE = 128, 2**63 - 1
_NUMBER = r"(?P<number>(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)"
_SIZE = re.compile(_NUMBER + r"\s*(?:(?P<prefix>[kmgtp])(?P<binary>i?))?(?:b|bytes?)?")
_DURATION = re.compile(_NUMBER + r"\s*(?P<unit>[a-z]*)\s*")
_UNIT_SECONDS = {
    name: seconds
    for seconds, names in {
        Decimal("0.001"): "ms msec millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}


def _normalize(value: object) -> str:
    text = str(value).strip().lower().replace("_", "")
    return text if len(text) <= _MAX_CHARACTERS else ""


def parse_size(value: object, *, name: str) -> int:
    """Bytes, from a number or text such as "16MiB" (powers of 1024) or "10 GB" (of 1000)."""
    match = _SIZE.fullmatch(_normalize(value))
    if match:
        power = "kmgtp".index(match["prefix"]) + 1 if match["prefix"] else 0
        size = Decimal(match["number"]) * (1024 if match["binary"] else 1000) ** power
        if size > _MAX_SIZE:
            raise ValueError(f'{name} is {value!r}; set it to "9000PB" or less')
        if power or size == int(size):
            return int(size)
    raise ValueError(
        f"{name} is {value!r}; set it to a whole number of bytes, 0 or more, "
        'or a size such as "16MiB" or "1.5 GB"'
    )


def parse_duration(value: object, *, name: str) -> float:
    """Seconds, from a number or text such as "90s", "1h 30m" or "inf"."""
    text = _normalize(value)
    if text in ("inf", "infinity"):
        return math.inf
    if re.fullmatch(_NUMBER, text):
        return float(text)
    parts = list(_DURATION.finditer(text))
    covers_text = parts and "".join(part[0] for part in parts) == text
    if covers_text and all(part["unit"] in _UNIT_SECONDS for part in parts):
        return float(sum(Decimal(part["number"]) * _UNIT_SECONDS[part["unit"]] for part in parts))
    raise ValueError(
        f'{name} is {value!r}; set it to seconds, 0 or more, a duration such as "5m", or "inf"'
    )


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def format_duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 119.95:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


_EXACT_SIZES = {f"{it}iB": 1024 ** (at + 1) for at, it in enumerate("KMGT")}
_EXACT_SIZES |= {f"{it}B": 1000 ** (at + 1) for at, it in enumerate("kMGT")}
_EXACT_DURATIONS = {"d": 86400, "h": 3600, "m": 60}


def format_setting(name: str, value: object) -> str:
    """The shortest text that a config file would read back as exactly this value."""
    if name == "patience" and value is None:
        return "auto"
    if isinstance(value, bool) or value is None:
        return "true" if value else "false"
    if not isinstance(value, int | float):
        return str(value)
    if name in ("max_staleness", "patience"):
        if value == math.inf:
            return "inf"
        unit = next(
            (it for it, size in _EXACT_DURATIONS.items() if value and not value % size), "s"
        )
        return f"{Decimal(repr(value / _EXACT_DURATIONS.get(unit, 1))).normalize():f}{unit}"
    spellings = [str(int(value))]
    if value and name.endswith(("_bytes", "_size")):
        exact = ((Decimal(int(value)) / size, unit) for unit, size in _EXACT_SIZES.items())
        spellings = [f"{number:f}{unit}" for number, unit in exact if number >= 1] or spellings
    return min(spellings, key=len)
