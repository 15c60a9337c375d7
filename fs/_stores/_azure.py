"""Azure Blob Storage, through adlfs."""

from collections.abc import Mapping
from typing import Any

from ...cache._base import on_first_use
from ._backend import Backend
from ._info import ObjectInfo
from .transport import public_url


class AzureBackend(Backend):
    """adlfs cannot make a read conditional, so each is followed by a check of the version."""

    lists_versions = lists_deeply = has_own_retries = True

    @on_first_use
    def root(self) -> str:
        target: Any = self.target  # the account may come from many options and variables
        return f"az+{public_url(target.service_client.url).rstrip('/')}"

    def version_of(self, info: Mapping[str, Any]) -> str | None:
        return str(info["etag"]).strip('"') if info.get("etag") else None

    def stat(self, path: str) -> ObjectInfo:
        with self.calling(path):
            return self.entry_of(self.target.info(path, refresh=True))
