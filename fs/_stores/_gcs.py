"""Google Cloud Storage, through gcsfs."""

import os
from collections.abc import Mapping
from typing import Any

from ...cache._base import on_first_use
from ._backend import Backend, Body
from ._info import ObjectInfo
from .transport import changed_error, public_url


class GcsBackend(Backend):
    lists_versions = lists_deeply = has_own_retries = True

    @on_first_use
    def root(self) -> str:
        endpoint = self.options.get("endpoint_url") or os.environ.get("STORAGE_EMULATOR_HOST")
        return f"gs+{public_url(endpoint).rstrip('/')}" if endpoint else "gs:/"

    def version_of(self, info: Mapping[str, Any]) -> str | None:
        return str(info["generation"]) if info.get("generation") else None

    def entry_of(self, info: Mapping[str, Any]) -> ObjectInfo:
        if info.get("contentEncoding") == "gzip":  # served unpacked and whole, whatever we ask
            info = {**info, "size": None}
        return super().entry_of(info)

    def open(self, path: str, entry: ObjectInfo, start: int, stop: int | None) -> Body:
        pin = {"generation": entry.version} if entry.version else {}
        with self.calling(path):
            try:
                data: Any = self.target.cat_file(path, start=start or None, end=stop, **pin)
            except FileNotFoundError:
                raise changed_error(self.describe(path)) from None
        if stop is None:
            return Body.of(data, pinned=bool(pin))
        return self.checked(path, entry, data, start, stop, pinned=bool(pin))
