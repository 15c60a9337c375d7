"""Saves tensors as safetensors, to any writable URL."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

from ....cache._base import parse_size
from ....cache._settings import ConfigLike
from ....fs._access import open_store_to_write
from .._layout import NEST_KEY
from .._loading import Checkpoint, CheckpointInternals, describe_tensor
from ._publish import Destination
from ._shard_writer import Fetch, Slot, checked_slot, planned_shards, spooled_shards
from ._state import FlatState, is_flat, is_tensor, lists_tensors


def save_checkpoint(
    url: str | os.PathLike[str],
    tensors: Any,
    *,
    metadata: Mapping[str, Any] | None = None,
    max_shard_bytes: int | str | None = None,
    config: ConfigLike = None,
    storage_options: Mapping[str, Any] | None = None,
    **settings: object,
) -> None:
    """Write safetensors to a `.safetensors` URL, or as `model.safetensors` in a folder.

    `tensors` are NumPy, PyTorch or JAX arrays: a mapping, an open checkpoint or a stream of pairs.
    It may also be any nest of dicts, lists and tuples with plain values, which `restore` rebuilds.
    Past `max_shard_bytes` they go into shards and an index. The format's metadata is text, so other
    values are stored as JSON. A reader sees the old checkpoint or the new one, never a mix.
    """
    text, max_bytes = metadata_text(metadata or {}), shard_limit(max_shard_bytes)
    if isinstance(tensors, Checkpoint):
        if CheckpointInternals(tensors).format == "safetensors" and NEST_KEY in tensors.metadata:
            text[NEST_KEY] = tensors.metadata[NEST_KEY]
    elif _is_nest(tensors):
        flat = FlatState(tensors)
        tensors, text = flat.tensors, text | flat.metadata
    elif isinstance(tensors, dict) and any(map(lists_tensors, tensors.values())):
        flat = FlatState(tensors, stacks=True)
        tensors, text = flat.tensors, text | flat.metadata
    if isinstance(tensors, Mapping):
        shards = planned_shards(*_plan(tensors), max_bytes=max_bytes)
    else:
        shards = spooled_shards(tensors, max_bytes=max_bytes)
    store, path = open_store_to_write(
        url, config=config, storage_options=storage_options, **settings
    )
    Destination(store, path).publish(shards, text)


def _is_nest(state: object) -> bool:
    if isinstance(state, Mapping):
        return not is_flat(state.items())
    if isinstance(state, list | tuple):
        return not is_flat(state)
    return is_tensor(state) or not isinstance(state, Iterable)


def _plan(tensors: Mapping[Any, Any]) -> tuple[list[Slot], Fetch]:
    if isinstance(tensors, Checkpoint):
        slots = [checked_slot(name, spec.dtype, spec.shape) for name, spec in tensors.specs.items()]
        return slots, lambda names: (array for _, array in tensors.stream(names))
    slots = [checked_slot(name, *describe_tensor(value)) for name, value in tensors.items()]
    return slots, lambda names: (tensors[name] for name in names)


def shard_limit(max_shard_bytes: int | str | None) -> float:
    if max_shard_bytes is None:
        return math.inf
    if not (limit := parse_size(max_shard_bytes, name="max_shard_bytes")):
        raise ValueError('max_shard_bytes is 0; give a size such as "5GB", or leave it out')
    return limit


def metadata_text(metadata: Mapping[str, Any]) -> dict[str, str]:
    text = {}
    for key, value in metadata.items():
        try:
            text[str(key)] = value if isinstance(value, str) else json.dumps(value, default=_listed)
        except (TypeError, ValueError) as cause:
            raise ValueError(
                f"metadata[{key!r}] cannot be stored as JSON ({cause}); convert it to text"
            ) from cause
    return text


def _listed(value: Any) -> object:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()
