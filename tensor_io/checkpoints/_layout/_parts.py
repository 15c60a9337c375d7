"""Contents made of smaller things: the leaves of a nest, or several checkpoints."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any

from ..._validation import DamageError
from ._contents import MAX_HEADER_BYTES, Contents
from ._entries import TensorEntry
from ._nests import Leaf, map_leaves


def contents_of_nest(nest: dict[Any, Any] | list[Any]) -> Contents:
    """Names each `Leaf` by its keys, joined by dots. A value with no leaf inside stays whole."""
    entries: dict[str, TensorEntry] = {}
    spent = 0

    def split(prefix: str, container: Any) -> dict[str, Any] | None:
        """The container's other values by name, or None if it holds no tensor."""
        nonlocal spent
        count, values = len(entries), {}
        for key, value in container.items() if type(container) is dict else enumerate(container):
            spent += len(name := f"{prefix}{key}")
            if spent > MAX_HEADER_BYTES:
                raise DamageError(f"its names come to more than {MAX_HEADER_BYTES:,} characters")
            if isinstance(value, Leaf):
                if entries.setdefault(name, value.entry) is not value.entry:
                    raise DamageError(f"two different tensors would both be named {name!r}")
            elif isinstance(value, dict | list) and (inner := split(f"{name}.", value)) is not None:
                values |= inner
            else:
                values[name] = value
        return values if len(entries) > count or not prefix else None

    return Contents(entries, split("", nest) or {}, partial(map_leaves, nest, _same))


def _same(leaf: Leaf) -> Leaf:
    return leaf


class Parts(Contents):
    """Several checkpoints as one, with each name after its part's name and a dot."""

    def __init__(self, parts: Mapping[str, Contents], values: dict[str, Any]) -> None:
        super().__init__({}, values)
        self._parts = parts
        self._homes = {
            f"{key}.{name}": (key, name) for key, part in parts.items() for name in part.names
        }
        if len(self._homes) < sum(len(part.names) for part in parts.values()):
            raise DamageError("two different tensors would have one name")

    @property
    def names(self) -> Collection[str]:
        return self._homes.keys()

    def entries(self, names: Iterable[str]) -> dict[str, TensorEntry]:
        homes = {name: self._homes[name] for name in names}
        found = {
            key: part.entries([name for home, name in homes.values() if home == key])
            for key, part in self._parts.items()
        }
        return {name: found[key][inner] for name, (key, inner) in homes.items()}

    def metadata(self) -> dict[str, Any]:
        return super().metadata() | {
            f"{key}.{name}": value
            for key, part in self._parts.items()
            for name, value in part.metadata().items()
        }

    def nest(self, url: str) -> Any:
        return super().metadata() | {key: part.nest(url) for key, part in self._parts.items()}
