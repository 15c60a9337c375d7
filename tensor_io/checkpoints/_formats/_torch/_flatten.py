"""Splits an unpickled structure into tensors and other values, under dotted names."""

from collections.abc import Iterator
from typing import Any

from ...._validation import DamageError
from ..._layout import Placeholder, is_tensor_recipe
from ._allowlist import Storage, StoredTensor
from ._unpickle import Unpickled

ROOT_NAME = "data"  # of a value that is the whole file
_NAME_WEIGHT = 32  # the cost of one name, beside its characters
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")


class Flattened:
    """A container with a tensor anywhere inside is opened. Any other value stays whole."""

    def __init__(self, pickle: Unpickled) -> None:
        self.tensors: dict[str, StoredTensor] = {}
        self.metadata: dict[str, Any] = {}
        self.unread: list[str] = []  # the names of tensors that are in neither
        self._searched: dict[int, bool] = {}
        self._budget = pickle.max_weight
        self._holds: dict[int, bool] = {}
        root = pickle.value
        if isinstance(root, dict) or (self._holds_tensor(root) and not _is_tensor(root)):
            self.nest = self._open("", root)
        else:
            self.nest = self._add(ROOT_NAME, root)

    def _open(self, prefix: str, container: object) -> object:
        """Returns its nest. An object of any other class becomes a dict of its parts."""
        parts = {key: self._add(f"{prefix}{key}", value) for key, value in _children(container)}
        return type(container)(parts.values()) if isinstance(container, list | tuple) else parts

    def _add(self, name: str, value: object) -> object:
        self._spend(name)
        if isinstance(value, StoredTensor):
            if self.tensors.setdefault(name, value) is not value:
                raise DamageError(f"two different tensors would both be named {name!r}")
            for attribute in value.attached:
                self._spend(inner := f"{name}.{attribute}")
                self.unread.append(inner)
        elif self._holds_tensor(value):
            return self._open(f"{name}.", value)
        else:
            self.metadata[name] = value
            self._find_unread(name, value)
        return value

    def _find_unread(self, name: str, value: object) -> None:
        if _is_unread(value):
            self.unread.append(name)
        elif self._holds_unread(value):
            for key, child in _children(value):
                self._spend(inner := f"{name}.{key}")
                self._find_unread(inner, child)

    def _holds_unread(self, value: object) -> bool:
        if _is_unread(value) or not isinstance(value, dict | list | tuple | Placeholder):
            return _is_unread(value)
        if id(value) not in self._searched:
            self._searched[id(value)] = any(map(self._holds_unread, _members(value)))
        return self._searched[id(value)]

    def _spend(self, name: str) -> None:
        self._budget -= _NAME_WEIGHT + len(name)
        if self._budget < 0:
            raise DamageError("its pickle expands to far more names than it could list")

    def _holds_tensor(self, value: object) -> bool:
        if not isinstance(value, dict | list | tuple | Placeholder):
            return _is_tensor(value)
        if id(value) not in self._holds:
            self._holds[id(value)] = any(map(self._holds_tensor, _members(value)))
        return self._holds[id(value)]


def _is_tensor(value: object) -> bool:
    return isinstance(value, StoredTensor)


def _is_unread(value: object) -> bool:
    return is_tensor_recipe(value.name) if type(value) is Placeholder else type(value) is Storage


def _members(container: Any) -> Any:
    if isinstance(container, Placeholder):
        return container.args, container.state
    return container.values() if isinstance(container, dict) else container


def _children(value: Any) -> Iterator[tuple[object, object]]:
    if isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from enumerate(value)
    elif isinstance(value, Placeholder):
        state = value.state
        if isinstance(state, dict) and all(isinstance(state.get(p), dict) for p in _MODULE_PARTS):
            yield from _module_children(state)
            return
        yield from enumerate(value.args)
        if isinstance(state, dict) or (isinstance(state, list | tuple) and not value.args):
            yield from _children(state)
        elif state is not None:
            yield "state", state


def _module_children(state: dict[str, Any]) -> Iterator[tuple[object, object]]:
    """A pickled `nn.Module`, under the names that its `state_dict()` would give."""
    unsaved = state.get("_non_persistent_buffers_set")
    for part in _MODULE_PARTS:
        for name, child in state[part].items():
            if not (isinstance(unsaved, frozenset) and name in unsaved):
                yield name, child
