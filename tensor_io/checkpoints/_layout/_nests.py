"""The nesting of a saved state, and the JSON that records it in a safetensors file's metadata.

    {"version": 1, "root": NODE}

With "flat": true beside those, the tensors are a flat dict's values, and need no place in the nest.
A node is null, a boolean, a number, text or a list of nodes, standing for itself, or an object
with one key that names its kind:

    numpy, torch, jax          the name of a tensor, and the framework that it came from
    row                        [the framework, a tensor's name, [an index for each first axis]]
    numpy_state                the same, for an array inside the state of a NumPy generator
    jax_key                    [the name of a PRNG key's data, the name of its algorithm]
    dict, ordered, counter     [[key, value], ...]
    tuple, set, frozenset      [item, ...]
    namedtuple                 [its type's name, [field, ...], [item, ...]]
    float, complex             its `repr`
    bytes                      base64
    scalar                     [a NumPy dtype's name, base64 of its bytes]
"""

import base64
from collections import Counter, OrderedDict, namedtuple
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from ..._errors import FormatError
from ..._validation import DamageError, expect, load_json, require
from ._dtypes import dtype_named
from ._entries import TensorEntry

NEST_KEY = "millpond.nest"
NEST_VERSION = 1
MAX_NEST_DEPTH = 100
MAPPING_KINDS = {"ordered": OrderedDict, "counter": Counter, "dict": dict}
GROUP_KINDS = {"tuple": tuple, "set": set, "frozenset": frozenset}


@dataclass(frozen=True, slots=True, eq=False)
class Leaf:
    """A tensor's place in a nest. Tied tensors have one leaf."""

    name: str
    entry: TensorEntry
    framework: str  # that it was saved from
    is_numpy_state: bool = False  # so that no other framework's tensor will do
    key_algorithm: str | None = None  # of a JAX PRNG key
    index: tuple[int, ...] = ()  # of a row of the entry


def map_leaves(nest: Any, change: Callable[[Any], Any], *, kind: type = Leaf) -> Any:
    """A copy of the nest, with something else for each leaf."""
    if isinstance(nest, kind):
        return change(nest)
    if isinstance(nest, dict):
        return type(nest)({key: map_leaves(it, change, kind=kind) for key, it in nest.items()})
    if isinstance(nest, list | tuple):
        items = [map_leaves(item, change, kind=kind) for item in nest]
        return getattr(nest, "_make", type(nest))(items)
    return nest


def decode_nest(text: str, entries: Mapping[str, TensorEntry], *, url: str) -> Any:
    record = expect(load_json(text), dict, "its nesting")
    if (version := require(record, "version", int)) > NEST_VERSION:
        raise FormatError(
            f"{url} records its nesting in version {version}, which is newer than this millpond; "
            "upgrade it, or use `load` for the tensors by name"
        )
    decoder = _Decoder(entries)
    try:
        nest = decoder.decode(require(record, "root"), 0)
    except (TypeError, ValueError) as cause:
        raise DamageError(f"its nesting is malformed ({cause})") from cause
    if not record.get("flat") and (unplaced := entries.keys() - {it for it, _ in decoder.leaves}):
        raise DamageError(f"its nesting has no place for the tensor {min(unplaced)!r}")
    return nest


@lru_cache(256)
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """A type like the one that was saved, which a file must not be able to import."""
    return namedtuple(name, fields, rename=True)


class _Decoder:
    def __init__(self, entries: Mapping[str, TensorEntry]) -> None:
        self._entries = entries
        self.leaves: dict[tuple[str, tuple[int, ...]], Leaf] = {}

    def decode(self, node: Any, depth: int) -> Any:
        if depth > MAX_NEST_DEPTH:
            raise DamageError(f"its values are nested more than {MAX_NEST_DEPTH} deep")
        if isinstance(node, list):
            return [self.decode(item, depth + 1) for item in node]
        if not isinstance(node, dict):
            return node
        ((kind, value),) = node.items()
        match kind, value:
            case "numpy" | "torch" | "jax", str(name):
                return self._leaf(name, kind)
            case "row", ["numpy" | "torch" | "jax" as framework, str(name), list(index)]:
                return self._leaf(name, framework, tuple(index))
            case "numpy_state", str(name):
                return self._leaf(name, "numpy", is_numpy_state=True)
            case "jax_key", [str(name), str(algorithm)]:
                return self._leaf(name, "jax", key_algorithm=algorithm)
            case _, list(pairs) if kind in MAPPING_KINDS:
                return MAPPING_KINDS[kind](dict(self.decode(pair, depth) for pair in pairs))
            case _, list(items) if kind in GROUP_KINDS:
                return GROUP_KINDS[kind](self.decode(items, depth))
            case "namedtuple", [str(name), list(fields), list(items)]:
                return _named_tuple(name, tuple(fields))(*self.decode(items, depth))
            case "float" | "complex", str(text):
                return float(text) if kind == "float" else complex(text)
            case "bytes", str(text):
                return base64.b64decode(text, validate=True)
            case "scalar", [str(dtype), str(text)] if dtype.isidentifier():
                (scalar,) = np.frombuffer(base64.b64decode(text), dtype_named(dtype))
                return scalar
        raise DamageError(f"its nesting holds a value of the unknown kind {kind!r}")

    def _leaf(self, name: str, framework: str, index: tuple[int, ...] = (), **marks: Any) -> Leaf:
        if name not in self._entries:
            raise DamageError(f"its nesting calls for the tensor {name!r}, which it lacks")
        entry = self._entries[name]
        sizes = entry.spec.shape[: len(index)]
        if not all(type(at) is int and 0 <= at < n for at, n in zip(index, sizes, strict=True)):
            raise DamageError(f"its nesting calls for a row that {name!r} lacks")
        leaf = Leaf(name, entry, framework, index=index, **marks)
        return self.leaves.setdefault((name, index), leaf)
