"""What a format reader returns, and how its complaints become one kind of error."""

import struct
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..._errors import FormatError
from ._entries import TensorEntry

MAX_HEADER_BYTES = 100_000_000  # the safetensors library's limit, used for every format
MAX_DEPTH = 200

_DAMAGE = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


class Contents:
    """A checkpoint's tensors and other values. Those that cost reads may be given as a function."""

    def __init__(
        self,
        format: str,
        entries: Mapping[str, TensorEntry],
        metadata: dict[str, Any] | Callable[[], dict[str, Any]],
    ) -> None:
        self._format, self._entries, self._metadata = format, entries, metadata

    @property
    def format(self) -> str:
        return self._format

    @property
    def names(self) -> Collection[str]:
        return self._entries.keys()

    def entries(self, names: Iterable[str]) -> dict[str, TensorEntry]:
        return {name: self._entries[name] for name in names}

    def metadata(self) -> dict[str, Any]:
        return self._metadata() if callable(self._metadata) else self._metadata


@contextmanager
def parsing(url: str, kind: str) -> Iterator[None]:
    """Report damage as `FormatError`. Inside, raise EOFError for a file that ends too soon."""
    try:
        yield
    except (FormatError, OSError):
        raise
    except EOFError as cause:
        raise FormatError(
            f"{url} is a truncated {kind}: {cause!s:.300}; download or save it again"
        ) from cause
    except (*_DAMAGE, struct.error) as cause:
        reason = f"{cause} is missing or unknown" if isinstance(cause, KeyError) else str(cause)
        raise FormatError(
            f"{url} is a damaged {kind}: {reason:.300}; download or save it again"
        ) from cause
