"""Saves in torch's own layout, so that a reader sees the old checkpoint or the new one.

Data files get names that no other save uses, and writing `.metadata` then publishes them.
"""

import io
import logging
import pickle
import re
import secrets
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from .._saving import Background, Destination
from ._location import Located

_FILE_BYTES = 2**27  # one file is filled in memory while the one before it is uploaded
_OWN_FILE = re.compile(r"__[0-9a-f]{16}\.distcp")

_log = logging.getLogger("millpond.tensor_io")


class StorageWriter(Located, storage.StorageWriter):
    """For `dcp.save` and `dcp.async_save`. torch's own readers open what it writes."""

    def set_up_storage_writer(self, is_coordinator: bool, *_: Any, **options: Any) -> None:
        if not options.get("use_collectives", True):
            raise NotImplementedError(
                "millpond publishes all ranks' files with one .metadata; leave use_collectives on"
            )

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        destination, background, results = self._destination(), Background(), []
        url = self._store.describe(self._folder)
        try:
            for archives in _files(plan, planner):
                name, offset = f"__{secrets.token_hex(8)}.distcp", 0
                for item, archive in archives:
                    place = _StorageInfo(name, offset, len(archive))
                    results.append(WriteResult(item.index, len(archive), place))
                    offset += len(archive)
                background.wait()
                write = partial(destination.add, name, [archive for _, archive in archives])
                background.start(write, failure=f"a part of {url} was not saved")
        finally:
            background.wait()
        done = Future[list[WriteResult]]()
        done.set_result(results)
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        metadata.storage_data = {it.index: it.storage_data for rank in results for it in rank}
        metadata.storage_meta = StorageMeta(save_id=secrets.token_hex(16))
        metadata.version = CURRENT_DCP_VERSION
        self._destination().put(".metadata", [pickle.dumps(metadata)])
        try:
            self._drop_files_but({place.relative_path for place in metadata.storage_data.values()})
        except OSError as error:
            _log.warning("the checkpoint is saved, but older files were not removed: %s", error)

    def _destination(self) -> Destination:
        """Of the folder, whatever it is called."""
        return Destination(self._store, self._store.join(self._folder, "any.safetensors"))

    def _drop_files_but(self, kept: set[str]) -> None:
        """Those of the save that was replaced, and of any that was killed."""

        def is_litter(name: str) -> bool:
            return name == ".metadata" or (bool(_OWN_FILE.fullmatch(name)) and name not in kept)

        paths = self._store.fs.ls(self._folder, detail=False, refresh=True)
        names = [self._store.split(path)[1] for path in paths]
        for name in filter(is_litter, set(names) - {".metadata"}):
            with suppress(FileNotFoundError):
                self._store.fs.rm_file(self._store.join(self._folder, name))
        self._destination().clear_litter(names, is_litter)


def _files(plan: SavePlan, planner: SavePlanner) -> Iterator[list[tuple[WriteItem, memoryview]]]:
    archives, filled = [], 0
    for item in plan.items:
        archives.append((item, archive := _archive(planner.resolve_data(item))))
        if (filled := filled + len(archive)) >= _FILE_BYTES:
            yield archives
            archives, filled = [], 0
    if archives:
        yield archives


def _archive(data: torch.Tensor | io.BytesIO) -> memoryview:
    if isinstance(data, io.BytesIO):
        return memoryview(data.getvalue())
    tensor = data.detach().cpu().contiguous()
    if tensor.untyped_storage().nbytes() != tensor.nbytes:  # torch.save would write it all
        tensor = tensor.clone()
    torch.save(tensor, archive := io.BytesIO())
    return memoryview(archive.getvalue())
