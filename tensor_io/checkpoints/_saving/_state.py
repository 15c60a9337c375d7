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

_ROOT_NAME = "data"  # of a tensor that is the whole state


def is_tensor(value: object) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "shape")


def is_flat(pairs: Any) -> bool:
    """Whether the pairs are only names and arrays. Numbers, and lists of them, count as arrays."""
    return all(
        isinstance(pair, tuple | list)
        and len(pair) == 2
        and isinstance(pair[0], str)
        and ((is_tensor(pair[1]) and not _is_jax_key(pair[1])) or _is_numbers(pair[1]))
        for pair in pairs
    )


def _is_numbers(value: object) -> bool:
    try:
        return not _has_parts(value) and np.asarray(value).dtype.kind in "biuf"
    except (RecursionError, TypeError, ValueError):  # it holds itself, or is ragged
        return False


def _has_parts(value: object) -> bool:
    """Whether it holds a tensor or a mapping, which one array could not give back."""
    if isinstance(value, list | tuple):
        return any(map(_has_parts, value))
    return isinstance(value, Mapping) or (is_tensor(value) and not isinstance(value, np.generic))


class FlatState:
    """`tensors` by dotted name, and the `metadata` from which `restore` rebuilds the nest."""

    def __init__(self, state: object) -> None:
        self.tensors: dict[str, Any] = {}
        self._nodes: dict[object, dict[str, Any]] = {}  # by the memory that each tensor shows
        self._alive: list[object] = []  # so that no other tensor is given that memory
        root = self._encode(state, (), in_generator=False)
        record = {"version": NEST_VERSION, "root": root}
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
        name = stem = ".".join(map(str, path)) or _ROOT_NAME
        count = 1
        while name in self.tensors or name == METADATA_KEY:  # as for "a.b" beside "a" then "b"
            name = f"{stem}#{(count := count + 1)}"
        self._alive.append(tensor)
        if _is_jax_key(tensor):
            random = sys.modules["jax"].random
            node = {"jax_key": [name, str(random.key_impl(tensor))]}
            tensor = random.key_data(tensor)
        else:
            node = {"numpy_state" if in_generator else framework: name}
        self.tensors[name], self._nodes[memory] = tensor, node
        return node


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
