"""Streams a checkpoint of any format into safetensors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ....cache._blocks import RunningTotal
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
from ._model_folder import MODEL_FILES, PIPELINE_INDEX, ModelFolder
from ._report import plain_json

_INDEX_TOTALS = ("total_size", "total_parameters")


class Converted(NamedTuple):
    url: str
    tensor_count: int
    bytes: int
    copied: list[str]  # model files
    left_out: list[str]  # tensors of kinds that millpond does not read
    left_behind: list[str]  # folders and large files beside the model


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
    variant: str | None = None,
) -> Converted:
    max_bytes = shard_limit(max_shard_bytes)
    floats = None if dtype is None else floating_dtype(dtype)
    target_store, target_path = open_store_to_write(target, config=config)
    destination = Destination(target_store, target_path)
    store, path = open_store(source, config=config)
    companions = MODEL_FILES if destination.is_folder else ("config.json",)
    checkpoint, found = open_with_companions(store, path, companions, variant=variant)
    with checkpoint:
        is_pipeline = CheckpointInternals(checkpoint).format == "diffusers pipeline"
        if prefix or not is_pipeline:  # what is written is then no pipeline
            found.pop(PIPELINE_INDEX, None)
        has_folder = destination.is_folder and not (is_pipeline and prefix)
        folder = ModelFolder(store, path, found, is_wanted=has_folder)
        values = {k: v for k, v in checkpoint.metadata.items() if k not in _INDEX_TOTALS}
        if prefix or exclude:
            values.pop(NEST_KEY, None)  # it names tensors that are renamed or left out
        # A pipeline's parts each go to their own folder, under their own names.
        parts = {prefix: ""}
        if PIPELINE_INDEX in folder.files:
            models = dict.fromkeys(name.partition(".")[0] for name in checkpoint)
            parts, values = {f"{part}.": f"{part}/" for part in models}, {"format": "pt"}
        slots = {
            start: _chosen_slots(checkpoint, start, exclude, floats, folder.is_quantized(place))
            for start, place in parts.items()
        }
        total_bytes = sum(slot.nbytes for part in slots.values() for slot in part)
        count = RunningTotal(total_bytes, progress)
        for start, place in parts.items():
            name = place + folder.weights_name(place)
            file = target_store.join(target_path, name) if destination.is_folder else target_path
            fetch = partial(_fetch, checkpoint, start, slots[start])
            shards = planned_shards(slots[start], fetch, max_bytes=max_bytes)
            text = metadata_text(plain_json(values))
            Destination(target_store, file).publish(_counted(shards, count), text)
        copied = list(folder.files) if has_folder else []
        for name in copied:
            above, _, file = name.rpartition("/")
            home = target_store.join(target_path, above) if above else target_path
            Destination(target_store, home).put(file, [folder.contents(name, floats)])
    url, tensor_count = target_store.describe(target_path), sum(map(len, slots.values()))
    unread = _unread_tensors(checkpoint.metadata)
    return Converted(url, tensor_count, total_bytes, copied, unread, folder.left_behind)


def _fetch(
    checkpoint: Checkpoint, prefix: str, slots: Sequence[Slot], names: list[str]
) -> Iterator[np.ndarray]:
    dtypes = {slot.name: slot.dtype for slot in slots}
    for name, array in checkpoint.stream([prefix + name for name in names]):
        yield array.astype(dtypes[name.removeprefix(prefix)], copy=False)


def _chosen_slots(
    checkpoint: Checkpoint,
    prefix: str,
    exclude: Sequence[str],
    floats: np.dtype | None,
    is_quantized: bool,
) -> list[Slot]:
    slots = []
    for name, spec in checkpoint.specs.items():
        is_excluded = name in exclude or any(
            fnmatchcase(name, glob) for glob in exclude if glob not in checkpoint
        )
        if name.startswith(prefix) and not is_excluded:
            # The config's `quantization_config` describes these, and has to stay true.
            is_kept = is_quantized and (spec.dtype.itemsize == 1 or "scale" in name)
            is_cast = floats is not None and is_floating(spec.dtype) and not is_kept
            dtype = floats if floats is not None and is_cast else spec.dtype
            slots.append(checked_slot(name.removeprefix(prefix), dtype, spec.shape))
    if not slots:
        url = CheckpointInternals(checkpoint).url
        raise ValueError(
            f"{url} has no tensors to convert, or none that --prefix and --exclude "
            "leave; `millpond inspect` lists their names"
        )
    return slots


def _counted(shards: Iterable[OutputShard], count: RunningTotal) -> Iterator[OutputShard]:
    def counting(chunks: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
        for chunk in chunks:
            yield chunk
            count(len(chunk))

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
