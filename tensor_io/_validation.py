"""How a parser says that its input is damaged.

Only `DamageError` is ever reported as damage. So a parser checks what it reads and raises that on
purpose, and a TypeError or KeyError that escapes from it is a bug, and comes out as itself.
"""

import json
import traceback
from collections.abc import Mapping
from typing import Any


class DamageError(Exception):
    """The input breaks its format's rules. Whoever knows the file's name turns it into an error."""


class TruncationError(DamageError):
    """The input ends too soon."""


def expect(value: Any, kind: Any, what: str) -> Any:
    """The value, once it is known to be of a type or a union of types."""
    if not isinstance(value, kind):
        raise DamageError(f"{what} has the wrong type ({type(value).__name__})")
    return value


def require(mapping: Mapping[Any, Any], key: Any, kind: Any = object) -> Any:
    """`mapping[key]`, where the input chose the key or filled the mapping."""
    if key not in mapping:
        raise DamageError(f"{key!r} is missing or unknown")
    value = mapping[key]
    return value if isinstance(value, kind) else expect(value, kind, repr(key))


def decode_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as cause:
        raise DamageError(str(cause)) from cause


def load_json(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (RecursionError, ValueError) as cause:
        raise DamageError(str(cause)) from cause


def raised_by_library(error: BaseException) -> bool:
    """Whether an error that was just caught passed through no other code of ours.

    A library that parses one of our file objects calls back into us, and its complaints have the
    same types as our bugs would.
    """
    _, *callees = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return not any(frame.f_globals.get("__name__", "").startswith("millpond.") for frame in callees)
