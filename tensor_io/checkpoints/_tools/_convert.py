"""Streams a checkpoint of any format into safetensors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from ....cache._settings import CacheConfig
from ....fs._access import open_store, open_store_to_write
from .._layout import NEST_KEY, Placeholder, is_floating, is_tensor_recipe
from .._loading import ByteProgress, Checkpoint, CheckpointInternals, floating_dtype
from .._opening import open_with_companions
from .._saving import (
    Destination,
    OutputShard,
    Slot,
    checked_slot,
    metadata_text,
    planned_shards,
    shard_limit,
)
from ._report import plain_json

# What transformers needs beside the weights.
MODEL_FILES = (
    *("config.json", "generation_config.json", "preprocessor_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", "merges.txt"),
)
_INDEX_TOTALS = ("total_size", "total_parameters")


class Converted(NamedTuple):
    url: str
    tensor_count: int
    bytes: int
    copied: list[str]  # model files
    left_out: list[str]  # tensors of kinds that millpond does not read


def convert_checkpoint(
    source: str,
    target: str,
    *,
    config: CacheConfig,
    prefix: str,
    exclude: Sequence[str],
    dtype: str | None,
    max_shard_bytes: str | None,
    progress: ByteProgress,
) -> Converted:
    max_bytes = shard_limit(max_shard_bytes)
    floats = None if dtype is None else floating_dtype(dtype)
    target_store, target_path = open_store_to_write(target, config=config)
    destination = Destination(target_store, target_path)
    companions = MODEL_FILES if destination.is_folder else ()
    checkpoint, files = open_with_companions(*open_store(source, config=config), companions)
    with checkpoint:
        slots = _chosen_slots(checkpoint, prefix, exclude, floats)
        total_bytes = sum(slot.nbytes for slot in slots)
        values = {k: v for k, v in checkpoint.metadata.items() if k not in _INDEX_TOTALS}
        if prefix or exclude:
            values.pop(NEST_KEY, None)  # it names tensors that are renamed or left out

        def fetch(names: list[str]) -> Iterator[np.ndarray]:
            pairs = checkpoint.stream([prefix + name for name in names], dtype=floats)
            return (array for _, array in pairs)

        shards = planned_shards(slots, fetch, max_bytes=max_bytes)
        destination.publish(
            _counted(shards, total_bytes, progress), metadata_text(plain_json(values))
        )
        for name, blob in files.items():
            destination.put(name, [blob.read(0, blob.size)])
    url = target_store.describe(target_path)
    return Converted(url, len(slots), total_bytes, list(files), _unread_tensors(values))


def _chosen_slots(
    checkpoint: Checkpoint, prefix: str, exclude: Sequence[str], floats: np.dtype | None
) -> list[Slot]:
    slots = []
    for name, spec in checkpoint.specs.items():
        if name.startswith(prefix) and not any(fnmatchcase(name, glob) for glob in exclude):
            dtype = floats if floats is not None and is_floating(spec.dtype) else spec.dtype
            slots.append(checked_slot(name.removeprefix(prefix), dtype, spec.shape))
    if not slots:
        url = CheckpointInternals(checkpoint).url
        raise ValueError(
            f"{url} has no tensors to convert, or none that --prefix and --exclude "
            "leave; `millpond inspect` lists their names"
        )
    return slots


def _counted(
    shards: Iterable[OutputShard], total_bytes: int, progress: ByteProgress
) -> Iterator[OutputShard]:
    done_bytes = 0

    def counting(chunks: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
        nonlocal done_bytes
        for chunk in chunks:
            yield chunk
            done_bytes += len(chunk)
            progress(done_bytes, total_bytes)

    return (shard._replace(chunks=counting(shard.chunks)) for shard in shards)


def _unread_tensors(values: Mapping[Any, Any], prefix: str = "") -> list[str]:
    names = []
    for key, value in values.items():
        if isinstance(value, Placeholder) and is_tensor_recipe(value.name):
            names.append(f"{prefix}{key}")
        elif isinstance(value, dict | list | tuple):
            items = value if isinstance(value, dict) else dict(enumerate(value))
            names += _unread_tensors(items, f"{prefix}{key}.")
    return names
