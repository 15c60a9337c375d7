"""Loads each rank's part of a checkpoint, however it was sharded when it was saved."""

import dataclasses
import io
import pickle
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.futures import Future

from ....cache._blocks import ReadAhead
from ....fs._stores.transport import ObjectChangedError
from ..._errors import FormatError
from .._formats._torch import DistributedContents
from .._layout import PRIVATE, Box, ByteSource, Span, TensorSpec
from .._loading import CheckpointInternals, as_array, exporter, torch_dtype
from .._opening import open_with_companions
from ._location import Located

_AHEAD_BYTES = 512 * 2**20


class StorageReader(Located, storage.StorageReader):
    """For `dcp.load`. It reads the tensors of any format that `open_checkpoint` does.

    The planner is shown each tensor as one chunk, and the pieces are joined here.
    """

    def read_metadata(self) -> Metadata:  # pyright: ignore[reportIncompatibleMethodOverride]
        checkpoint = open_with_companions(self._store, self._folder, (), expected=".metadata")[0]
        self._version, self._opened = checkpoint.version, CheckpointInternals(checkpoint)
        contents, paths = self._opened.contents, None
        self._entries, self._values = contents.entries(contents.names), dict[str, ByteSource]()
        if isinstance(contents, DistributedContents):
            values, paths = contents.values.items(), contents.paths
            self._values = {name: it for name, it in values if isinstance(it, ByteSource)}
        items: dict[str, Any] = {name: _whole(name, it) for name, it in checkpoint.specs.items()}
        return Metadata(items | {name: BytesStorageMetadata() for name in self._values}, paths)

    def set_up_storage_reader(self, *_: Any, **__: Any) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        """Copies of a local folder have different versions on each host."""
        return dataclasses.replace(plan, storage_data=self._store.is_local or self._version)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise ObjectChangedError(
                f"{self._opened.url} is not the same checkpoint on all ranks, perhaps because it "
                "was saved again just now; load it again"
            )
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        steps = sorted(((self._spans(item), item) for item in plan.items), key=_place_in_files)
        window_bytes = min(self._store.prefetch_bytes, _AHEAD_BYTES)
        export = exporter("torch", None)
        with ReadAhead((spans for spans, _ in steps), window_bytes) as ahead:
            for step, (_, item) in enumerate(steps):
                ahead.reach(step)
                name = item.storage_index.fqn
                if item.type == LoadItemType.BYTE_IO:
                    planner.load_bytes(item, self._harmless_value(name))
                    continue
                found = export(self._entries[name].read(_box(item), PRIVATE), name)
                target = planner.resolve_tensor(item).detach()
                if target.shape != found.shape:
                    raise ValueError(
                        f"{name!r} has a part of shape {tuple(found.shape)} in {self._opened.url}, "
                        f"where {tuple(target.shape)} is wanted; check the model's config"
                    )
                planner.commit_tensor(item, _copy(target, found))
        done = Future[None]()
        done.set_result(None)
        return done

    def _spans(self, item: ReadItem) -> list[Span]:
        name = item.storage_index.fqn
        if item.type == LoadItemType.BYTE_IO:
            return [self._values[name].locate(0, self._values[name].size)]
        return list(self._entries[name].spans(_box(item)))

    def _harmless_value(self, name: str) -> io.BytesIO:
        """The planner unpickles whatever it is given, so torch's own allowlist sees it first."""
        data = self._values[name].read(0, self._values[name].size)
        try:
            value = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as cause:
            raise FormatError(
                f"{name!r} in {self._opened.url} is a pickled object that could run code; "
                "allow its class with torch.serialization.add_safe_globals, or leave it out"
            ) from cause
        torch.save(value, checked := io.BytesIO())
        checked.seek(0)
        return checked


def _copy(target: torch.Tensor, found: torch.Tensor) -> torch.Tensor:
    """On one thread if it can: torch's own would spin between tensors, and starve the fetches."""
    is_plain = type(target) is torch.Tensor and target.is_cpu and target.dtype == found.dtype
    if not is_plain or any(it.is_conj() or it.is_neg() for it in (target, found)):
        return target.copy_(found)
    np.copyto(as_array(target), as_array(found))
    torch.autograd.graph.increment_version(target)
    return target


def _whole(name: str, spec: TensorSpec) -> TensorStorageMetadata:
    size, properties = torch.Size(spec.shape), TensorProperties(torch_dtype(spec.dtype, name))
    chunk = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return TensorStorageMetadata(properties, size, [chunk])


def _box(item: ReadItem) -> Box:
    pairs = zip(item.storage_offsets, item.lengths, strict=True)
    return tuple(range(start, start + length) for start, length in pairs)


def _place_in_files(step: tuple[list[Span], ReadItem]) -> tuple[str, int]:
    return next(((blob.url, start) for blob, start, _ in step[0]), ("", 0))
