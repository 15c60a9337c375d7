"""Members of a zip or tar file, whose version is the archive's own."""

from collections.abc import Mapping
from typing import Any

from fsspec import AbstractFileSystem

from ...cache._blocks import RangeIgnoredError
from ...cache._counting import CacheStats
from ._backend import Backend, Body, Target
from ._info import ObjectInfo
from .transport import with_retries


class ArchiveBackend(Backend):
    def __init__(self, spec: Target, stats: CacheStats, holder: Backend) -> None:
        super().__init__(spec, stats)
        self._holder, self._archive = holder, holder.strip(str(spec.options["fo"]))
        self._version: str | None = None  # of the archive whose index the target holds

    def describe(self, path: str) -> str:
        return f"{self.protocol}://{path}::{self._holder.describe(self._archive)}"

    def subject(self, path: str) -> str:
        archive = self._holder.subject(self._archive)
        return f"{archive}/!{self.protocol}/{path.strip('/')}".rstrip("/")

    def version_of(self, info: Mapping[str, Any]) -> str | None:
        return self._version

    def lister(self) -> AbstractFileSystem:
        """An archive's filesystem reads its index once, so a new archive needs a new one."""
        version = with_retries(lambda: self._holder.stat(self._archive), self.stats).token
        with self._building:
            if version is None or version != self._version:
                # A shared client could take the archive's size from an old listing.
                options = {**self._holder.options, "skip_instance_cache": True}
                self._target, self._version = self.build_target(target_options=options), version
            return self.target

    def stat(self, path: str) -> ObjectInfo:
        with self.calling(path), self._building:
            return self.entry_of(self.lister().info(path))

    def open(self, path: str, entry: ObjectInfo, start: int, stop: int | None) -> Body:
        if self._version != entry.version:
            self.lister()
        if start:  # seeking in a packed member unpacks all that comes before
            raise RangeIgnoredError(self.describe(path))
        return super().open(path, entry, 0, None)
