"""Orbax's trees of arrays, and the steps that hold several of them."""

from collections.abc import Collection, Mapping
from typing import Any

from ...._errors import FormatError
from ...._validation import DamageError, expect, load_json, require
from ..._layout import (
    MAX_NEST_DEPTH,
    SHARED,
    ByteRange,
    ByteSource,
    Contents,
    Folder,
    Leaf,
    Manifest,
    MissingFileError,
    Parts,
    Placeholder,
    TensorEntry,
    contents_of_nest,
    parsing,
    read_index_file,
    warn_left_out,
)
from .._flax import read_tree, referenced_name
from ._ocdbt import MANIFEST_NAME, read_store
from ._zarr import MAX_CHUNKS, ZarrArray

_KIND = "Orbax checkpoint"
_TREE, _AGGREGATE, _STRINGS = "_METADATA", "checkpoint", "_strings.json"
_ARRAY_NOTES = "array_metadatas/process_0"
_EMPTY_VALUES = {
    "None": type(None),
    "Dict": dict,
    "List": list,
    "Tuple": tuple,
    "NamedTuple": tuple,
}
_FRAMEWORKS = {"jax.Array": "jax", "np.ndarray": "numpy", "scalar": "numpy"}
_SEQUENCE_KEY = 1
_USUAL_ITEMS = ("default", "state", "params", "items")  # of a step that does not list its own
_MAX_ITEMS = 1000


def read_step(source: ByteSource, name: str, folder: Folder) -> Manifest:
    """`_CHECKPOINT_METADATA` names the items of a step, each in a folder of its own."""
    handlers = _json(source).get("item_handlers")
    is_listed = isinstance(handlers, dict)
    items = list(handlers) if isinstance(handlers, dict) else list(_USUAL_ITEMS)
    if len(items) > _MAX_ITEMS:
        raise FormatError(f"{source.url} names more than {_MAX_ITEMS:,} items, which is the limit")
    blobs = folder.open_existing([f"{item}/{it}" for item in items for it in (_TREE, "metadata")])
    trees, values, unread = {}, {}, []
    for item in items:
        handler = str(handlers[item]) if isinstance(handlers, dict) else ""
        if f"{item}/{_TREE}" in blobs or any(kind in handler for kind in ("PyTree", "Standard")):
            (blob,) = (inner := folder.inside(item)).open([_TREE]).values()
            trees[item] = _Tree(ByteRange(blob), inner).contents()
        elif blob := "Json" in handler and blobs.get(f"{item}/metadata"):
            with parsing(blob.url, _KIND):
                values[item] = load_json(read_index_file(ByteRange(blob)))
        elif is_listed:
            unread.append(item)
    if not trees:
        raise MissingFileError(
            f"{source.url} has no tree of arrays beside it; open an item's folder"
        )
    warn_left_out(source.url, unread, "they are neither trees of arrays nor JSON; use Orbax")
    if not is_listed:
        warn_left_out(source.url, ["any other items"], "it lists none; open each item's folder")
    with parsing(source.url, _KIND):
        is_bare = list(trees) == ["default"] and not values  # as Orbax restores it
        contents = trees["default"] if is_bare else Parts(trees, values)
    return Manifest((), lambda _: contents)


def read_tree_folder(source: ByteSource, name: str, folder: Folder) -> Manifest:
    contents = _Tree(source, folder).contents()
    return Manifest((), lambda _: contents)


def read_aggregate(source: ByteSource, name: str, folder: Folder) -> Manifest | None:
    """Early Orbax and T5X keep the tree in a Flax file, which refers to the larger arrays."""
    if name != _AGGREGATE:
        return None
    if blob := folder.open_existing([_TREE]).get(_TREE):
        return read_tree_folder(ByteRange(blob), _TREE, folder)
    with parsing(source.url, _KIND):
        references: list[tuple[Any, Any, str]] = []
        _find_references(tree := read_tree(source, allows_references=True), references)
        arrays = _read_arrays(folder, [name for *_, name in references], {})
        for container, key, name in references:
            container[key] = Leaf(name, arrays[name], "numpy")
        contents = contents_of_nest(tree)
    return Manifest((), lambda _: contents)


def _find_references(container: Any, found: list[tuple[Any, Any, str]]) -> None:
    for key, value in container.items() if type(container) is dict else enumerate(container):
        if (name := referenced_name(value)) is not None:
            found.append((container, key, name.rstrip("/")))
        elif isinstance(value, dict | list):
            _find_references(value, found)


def _json(source: ByteSource) -> dict[str, Any]:
    with parsing(source.url, _KIND):
        return expect(load_json(read_index_file(source)), dict, "its JSON")


class _Branch(dict[Any, Any]):
    def finished(self) -> Any:
        parts = {k: it.finished() if type(it) is _Branch else it for k, it in self.items()}
        is_list = parts and parts.keys() == set(range(len(parts)))
        return [parts[index] for index in range(len(parts))] if is_list else parts


class _Tree:
    """`_METADATA` gives each leaf's keys and type. Its array is under the keys joined by dots."""

    def __init__(self, source: ByteSource, folder: Folder) -> None:
        self._source, self._folder, self._fields = source, folder, _json(source)
        beside = folder.open_existing([_STRINGS, _ARRAY_NOTES, _AGGREGATE])
        self._beside = {name: ByteRange(blob) for name, blob in beside.items()}

    def contents(self) -> Contents:
        with parsing(self._source.url, _KIND):
            listed = require(self._fields, "tree_metadata", dict).values()
            leaves = [_leaf_fields(expect(leaf, dict, "a leaf")) for leaf in listed]
            stored = [
                _name(keys) for keys, kind, skip in leaves if kind in _FRAMEWORKS and not skip
            ]
            arrays = _read_arrays(self._folder, stored, self._fields)
            texts = _json(self._beside[_STRINGS]) if _STRINGS in self._beside else {}
            small = self._beside.get(_AGGREGATE)
            aggregate = read_tree(small, allows_references=True) if small else {}
            algorithms, root, unread = self._key_algorithms(), _Branch(), []
            for keys, kind, is_skipped in leaves:
                name = _name(keys)
                if is_skipped and aggregate and kind in ("None", "string", *_FRAMEWORKS):
                    value = aggregate
                    for key in keys:
                        value = _inside(value, key)
                elif kind in _EMPTY_VALUES:
                    value = _EMPTY_VALUES[kind]()
                elif kind == "string":
                    value = require(texts, name)
                elif name not in arrays:
                    value = Placeholder(f"orbax.{kind}")
                    unread.append(name)
                elif kind == "scalar" and not arrays[name].spec.shape:
                    value = arrays[name].read((), SHARED).item()
                else:
                    framework = _FRAMEWORKS[kind]
                    value = Leaf(name, arrays[name], framework, key_algorithm=algorithms.get(name))
                _put(root, keys, value)
            warn_left_out(self._source.url, unread, "they have types of their own; use Orbax")
            return contents_of_nest(root.finished())

    def _key_algorithms(self) -> dict[str, str]:
        """Of the arrays that are JAX's random keys."""
        algorithms, notes = {}, self._beside.get(_ARRAY_NOTES)
        for note in require(_json(notes), "array_metadatas", list) if notes else ():
            match note:
                case {
                    "array_metadata": {
                        "param_name": str(name),
                        "ext_metadata": {"random_key_impl": str(algorithm)},
                    }
                }:
                    algorithms[name] = algorithm
        return algorithms


def _leaf_fields(leaf: dict[str, Any]) -> tuple[list[str | int], str, bool]:
    """Its keys, its type, and whether it has no array of its own."""
    keys: list[str | int] = []
    for step in require(leaf, "key_metadata", list):
        key = require(expect(step, dict, "a key"), "key", str)
        is_index = step.get("key_type") == _SEQUENCE_KEY and key.isascii() and key.isdigit()
        keys.append(int(key) if is_index and len(key) < 10 else key)
    if not 0 < len(keys) <= MAX_NEST_DEPTH:
        raise DamageError(f"a leaf has no keys, or more than {MAX_NEST_DEPTH}")
    value = require(leaf, "value_metadata", dict)
    return keys, require(value, "value_type", str), bool(value.get("skip_deserialize"))


def _name(keys: list[str | int]) -> str:
    return ".".join(map(str, keys))


def _inside(container: object, key: str | int) -> Any:
    items = dict(enumerate(container)) if isinstance(container, list) else container
    return require(expect(items, dict, "a branch"), key if type(container) is list else str(key))


def _put(branch: _Branch, keys: list[str | int], value: object) -> None:
    for key in keys[:-1]:
        branch = expect(branch.setdefault(key, _Branch()), _Branch, f"a part of {_name(keys)!r}")
    if keys[-1] in branch:
        raise DamageError(f"{_name(keys)!r} has the place of another value")
    branch[keys[-1]] = value


def _read_arrays(
    folder: Folder, names: Collection[str], settings: Mapping[str, Any]
) -> dict[str, TensorEntry]:
    if not names:
        return {}
    is_ocdbt = bool(settings.get("use_ocdbt") or folder.existing([MANIFEST_NAME]))
    store = read_store(folder) if is_ocdbt else {}

    def values(keys: Collection[str]) -> Mapping[str, ByteSource]:
        found = {} if is_ocdbt else folder.open_existing(keys)
        return store or {key: ByteRange(blob) for key, blob in found.items()}

    file = "zarr.json" if settings.get("use_zarr3") else ".zarray"
    described = values(keys := [f"{name}/{file}" for name in names])
    sources = [require(described, key) for key in keys]
    for source in sources:
        source.locate(0, 1).prefetch()
    # A chunk of zeros may have been left out, but among plain files it may also have been lost.
    may_omit = not settings.get("store_array_data_equal_to_fill_value")
    arrays = {
        name: ZarrArray(source, name, may_omit_chunks=may_omit)
        for name, source in zip(names, sources, strict=True)
    }
    if sum(array.chunk_count for array in arrays.values()) > MAX_CHUNKS:
        raise DamageError(f"it has more than {MAX_CHUNKS:,} chunks")
    chunks = values(keys := [key for array in arrays.values() for key in array.chunk_keys()])
    entries = {name: array.entry(chunks) for name, array in arrays.items()}
    if not is_ocdbt:
        absent = [key for key in keys if key not in chunks]
        warn_left_out(sources[0].url, absent, "they are read as zeros; check that none was lost")
    return entries
