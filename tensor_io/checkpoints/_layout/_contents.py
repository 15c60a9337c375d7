"""What a format reader returns, and how its complaints become one kind of error."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

from ....fs._objects import Blob
from ..._errors import FormatError
from ..._validation import (
    DamageError,
    TruncationError,
)
from ._byte_sources import ByteSource
from ._entries import TensorEntry
from ._nests import NEST_KEY, Leaf, decode_nest

MAX_HEADER_BYTES = 100_000_000  # the safetensors library's limit, used for every format
MAX_DEPTH = 200
MAX_SHARDS = 100_000

_log = logging.getLogger("millpond.tensor_io")


class Contents:
    """A checkpoint's tensors and other values. Those that cost reads may be given as a function."""

    _nest: Callable[[], Any] | None = None

    def __init__(
        self,
        entries: Mapping[str, TensorEntry],
        metadata: dict[str, Any] | Callable[[], dict[str, Any]],
        nest: Callable[[], Any] | None = None,
    ) -> None:
        self._format, self._entries, self._metadata, self._nest = "", entries, metadata, nest

    @property
    def format(self) -> str:
        return self._format

    def in_format(self, name: str) -> Self:
        """Name the format, unless a reader further in has, as for the kinds of zip archive."""
        self._format = self._format or name
        return self

    @property
    def names(self) -> Collection[str]:
        return self._entries.keys()

    def entries(self, names: Iterable[str]) -> dict[str, TensorEntry]:
        return {name: self._entries[name] for name in names}

    def metadata(self) -> dict[str, Any]:
        return self._metadata() if callable(self._metadata) else self._metadata

    def nest(self, url: str) -> Any:
        """The values as they were nested when saved, with a `Leaf` for each tensor."""
        if self._nest:
            return self._nest()
        entries = self.entries(self.names)
        if isinstance(text := self.metadata().get(NEST_KEY), str):
            with parsing(url, "checkpoint"):
                return decode_nest(text, entries, url=url)
        framework = "torch" if self.format.startswith("pytorch") else "numpy"
        return {name: Leaf(name, entry, framework) for name, entry in entries.items()}


class Manifest(NamedTuple):
    """The other files that a checkpoint needs, named from its folder, and how to read them."""

    files: Collection[str]
    assemble: Callable[[Mapping[str, Blob]], Contents]


@contextmanager
def parsing(url: str, kind: str) -> Iterator[None]:
    """Report a parser's `DamageError` as a `FormatError` that names the file."""
    try:
        yield
    except DamageError as cause:
        state = "truncated" if isinstance(cause, TruncationError) else "damaged"
        raise FormatError(
            f"{url} is a {state} {kind}: {cause!s:.300}; download or save it again"
        ) from cause


def first_few(names: Sequence[str]) -> str:
    shown = ", ".join(name[:200] for name in names[:6])
    return shown + (f" and {len(names) - 6:,} more" if len(names) > 6 else "")


def warn_left_out(url: str, names: Sequence[str], why: str) -> None:
    """A checkpoint never loads in part without saying so."""
    if names:
        _log.warning("%s loads without %s: %s", url, first_few(names), why)


def read_index_file(source: ByteSource) -> bytes:
    """All of a file that holds only an index."""
    if source.size > MAX_HEADER_BYTES:
        raise DamageError(f"it is over the limit of {MAX_HEADER_BYTES:,} bytes")
    return source.read(0, source.size)
