"""Takes a nest of tensors and plain values apart, into named tensors and a record of the rest."""

import base64
import json
import math
import sys
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from .._formats._safetensors import METADATA_KEY
from .._layout import GROUP_KINDS, MAPPING_KINDS, MAX_NEST_DEPTH, NEST_KEY, NEST_VERSION
from .._loading import describe_tensor

_ROOT_NAME = "data"  # of a tensor that is the whole state


def is_tensor(value: object) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "shape")


def is_flat(pairs: Any) -> bool:
    """Whether the pairs are only names and arrays. Numbers, and even lists, count as arrays."""
    return all(
        isinstance(pair, tuple | list)
        and len(pair) == 2
        and isinstance(pair[0], str)
        and (not _is_jax_key(pair[1]) if is_tensor(pair[1]) else _makes_an_array(pair[1]))
        for pair in pairs
    )


def _makes_an_array(value: object) -> bool:
    try:
        return np.asarray(value).dtype.kind not in "OSUMm"
    except (RuntimeError, TypeError, ValueError):  # it holds itself, is ragged or is on a device
        return False


def lists_tensors(value: object) -> bool:
    return isinstance(value, list | tuple) and any(
        (is_tensor(it) and not isinstance(it, np.generic)) or lists_tensors(it) for it in value
    )


class FlatState:
    """`tensors` by dotted name, and the `metadata` from which `restore` rebuilds the nest.

    With `stacks`, each value of a flat dict is one tensor, and those in a list are rows of it.
    """

    def __init__(self, state: Any, *, stacks: bool = False) -> None:
        self.tensors: dict[str, Any] = dict(state) if stacks else {}
        self._stacks: dict[object, str] = {
            name: describe_tensor(it)[0].name for name, it in self.tensors.items()
        }
        self._nodes: dict[object, dict[str, Any]] = {}  # by the memory that each tensor shows
        self._alive: list[object] = []  # so that no other tensor is given that memory
        root = self._encode(state, (), in_generator=False)
        record = {"version": NEST_VERSION, "root": root} | ({"flat": True} if stacks else {})
        self.metadata = {NEST_KEY: json.dumps(record, separators=(",", ":"))}

    def _encode(self, value: Any, path: tuple[object, ...], *, in_generator: bool) -> Any:
        if len(path) > MAX_NEST_DEPTH:
            raise ValueError(
                f"{_spelled(path[:4])}... is nested more than {MAX_NEST_DEPTH} deep, or holds "
                "itself; save a flatter state"
            )
        if not isinstance(value, Mapping | list | tuple):
            if is_tensor(value) and not isinstance(value, np.generic):
                return self._tensor(value, path, in_generator=in_generator)
            return _plain(value, path)
        in_generator = in_generator or _is_numpy_generator(value)

        def below(key: object, item: object) -> Any:
            return self._encode(item, (*path, key), in_generator=in_generator)

        if isinstance(value, Mapping):
            kind = next((it for it, cls in MAPPING_KINDS.items() if isinstance(value, cls)), "dict")
            return {kind: [[_plain(key, path), below(key, it)] for key, it in value.items()]}
        if fields := getattr(value, "_fields", None):
            return {"namedtuple": [type(value).__name__, fields, list(map(below, fields, value))]}
        items = [below(at, item) for at, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}

    def _tensor(self, tensor: Any, path: tuple[object, ...], *, in_generator: bool) -> Any:
        framework = _framework_of(tensor, path)
        if (memory := _memory_of(tensor, framework)) in self._nodes:
            return self._nodes[memory]
        self._alive.append(tensor)
        if self._is_in_stack(tensor, path):
            self._nodes[memory] = {"row": [framework, path[0], path[1:]]}
            return self._nodes[memory]
        name = stem = ".".join(map(str, path)) or _ROOT_NAME
        count = 1
        while name in self.tensors or name == METADATA_KEY:  # as for "a.b" beside "a" then "b"
            name = f"{stem}#{(count := count + 1)}"
        if _is_jax_key(tensor):
            random = sys.modules["jax"].random
            node = {"jax_key": [name, str(random.key_impl(tensor))]}
            tensor = random.key_data(tensor)
        else:
            node = {"numpy_state" if in_generator else framework: name}
        self.tensors[name], self._nodes[memory] = tensor, node
        return node

    def _is_in_stack(self, tensor: Any, path: tuple[object, ...]) -> bool:
        """Not if stacking changed its dtype."""
        is_indexed = self._stacks and all(isinstance(it, int) for it in path[1:])
        return bool(is_indexed) and self._stacks[path[0]] == describe_tensor(tensor)[0].name


def _plain(value: Any, path: tuple[object, ...]) -> Any:
    if isinstance(value, np.generic) and value.dtype.kind not in "OSUMm" and not value.dtype.names:
        return {"scalar": [value.dtype.name, base64.b64encode(value.tobytes()).decode()]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, complex):
        return {"complex": repr(value)}
    if isinstance(value, bytes | bytearray):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, tuple | set | frozenset):
        kind = next(kind for kind, group in GROUP_KINDS.items() if isinstance(value, group))
        return {kind: [_plain(item, path) for item in cast(Any, value)]}
    raise ValueError(
        f"{_spelled(path)} holds a {type(value).__name__}, which cannot be saved without pickle; "
        "save its state_dict(), or turn it into numbers, text, dicts and lists"
    )


def _spelled(path: tuple[object, ...]) -> str:
    return "state" + "".join(f"[{key!r}]" for key in path)


def _is_numpy_generator(value: Any) -> bool:
    if isinstance(value, Mapping):
        return "bit_generator" in value
    return len(value) == 5 and isinstance(value[0], str) and value[0] == "MT19937"


def _is_jax_key(value: Any) -> bool:
    return type(value).__name__ == "PRNGKeyArray"


def _framework_of(tensor: Any, path: tuple[object, ...]) -> str:
    if (jax := sys.modules.get("jax")) and isinstance(tensor, jax.Array):
        return "jax"
    if not ((torch := sys.modules.get("torch")) and isinstance(tensor, torch.Tensor)):
        return "numpy"
    if hasattr(tensor, "full_tensor"):
        raise ValueError(
            f"{_spelled(path)} is a DTensor, of which this rank has only a part; "
            "save its full_tensor(), or use torch.distributed.checkpoint"
        )
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized:
        raise ValueError(
            f"{_spelled(path)} is a sparse, quantized or meta tensor; save a dense one instead"
        )
    return "torch"


def _memory_of(tensor: Any, framework: str) -> object:
    """Equal for tied tensors, which `state_dict()` gives as different objects."""
    if framework == "torch" and tensor.data_ptr():
        view = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
        return tensor.device, tensor.data_ptr(), view
    return id(tensor)
