"""Google Cloud Storage and Azure, through their own fsspec clients."""

import os
from collections.abc import Mapping
from typing import Any

from ...cache._forks import on_first_use
from .._entries import Entry
from .._errors import changed_error
from .._redaction import public_url
from ._base import Backend, Body


class GcsBackend(Backend):
    lists_versions = lists_deeply = has_own_retries = True

    @on_first_use
    def root(self) -> str:
        endpoint = self.options.get("endpoint_url") or os.environ.get("STORAGE_EMULATOR_HOST")
        return f"gs+{public_url(endpoint).rstrip('/')}" if endpoint else "gs:/"

    def version_of(self, info: Mapping[str, Any]) -> str | None:
        return str(info["generation"]) if info.get("generation") else None

    def entry_of(self, info: Mapping[str, Any]) -> Entry:
        if info.get("contentEncoding") == "gzip":  # served unpacked and whole, whatever we ask
            info = {**info, "size": None}
        return super().entry_of(info)

    def open(self, path: str, entry: Entry, start: int, stop: int | None) -> Body:
        pin = {"generation": entry.version} if entry.version else {}
        with self.calling(path):
            try:
                data: Any = self.target.cat_file(path, start=start or None, end=stop, **pin)
            except FileNotFoundError:
                raise changed_error(self.describe(path)) from None
        if stop is None:
            return Body.of(data, pinned=bool(pin))
        return self.checked(path, entry, data, start, stop, pinned=bool(pin))


class AzureBackend(Backend):
    """adlfs cannot make a read conditional, so each is followed by a check of the version."""

    lists_versions = lists_deeply = has_own_retries = True

    @on_first_use
    def root(self) -> str:
        target: Any = self.target  # the account may come from many options and variables
        return f"az+{public_url(target.service_client.url).rstrip('/')}"

    def version_of(self, info: Mapping[str, Any]) -> str | None:
        return str(info["etag"]).strip('"') if info.get("etag") else None

    def stat(self, path: str) -> Entry:
        with self.calling(path):
            return self.entry_of(self.target.info(path, refresh=True))
