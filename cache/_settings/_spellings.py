"""The ways in which one URL can be spelled."""

import re

_ALIASES = {"s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az", "local": "file"}
_OUR_PREFIX = re.compile(r"millpond(::|://|\+(?=\w+://))", re.IGNORECASE)


def main_scheme(scheme: str) -> str:
    return _ALIASES.get(scheme, scheme)


def spellings_of(scheme: str) -> list[str]:
    """A main scheme, then its aliases."""
    return [scheme, *(alias for alias, main in _ALIASES.items() if main == scheme)]


def without_prefix(url: str) -> str:
    """The store's own URL, given one that may start with `millpond::` or `millpond+`."""
    return url[match.end() :] if (match := _OUR_PREFIX.match(url)) else url
