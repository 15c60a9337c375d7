"""Azure's block blobs. The store drops blocks that were never committed, after a week."""

import uuid
from typing import Any

from fsspec.asyn import sync

from .._azure import AzureBackend
from .._backend import Backend
from ._parts import Part, Upload, Uploads

_FILE = {"is_directory": "false"}  # as adlfs marks what it writes


class AzureUploads(Uploads):
    max_parts = 50_000

    @classmethod
    def serves(cls, backend: Backend, folder: str) -> bool:
        return isinstance(backend, AzureBackend)

    def _put_whole(self, upload: Upload, data: bytes) -> str | None:
        done = self._call("upload_blob", upload, data, overwrite=True, metadata=_FILE)
        return self._backend.version_of(done)

    def _begin(self, upload: Upload) -> None:
        return None

    def _send(self, upload: Upload, part: Part) -> str:
        self._call("stage_block", upload, name := uuid.uuid4().hex, part.data)
        return name

    def _finish(self, upload: Upload, receipts: list[Any]) -> str | None:
        done = self._call("commit_block_list", upload, receipts, metadata=_FILE)
        return self._backend.version_of(done)

    def _call(self, operation: str, upload: Upload, *arguments: Any, **options: Any) -> Any:
        client = self._client
        container, name, _ = client.split_path(upload.path)

        async def call() -> Any:
            async with client.service_client.get_blob_client(container, name) as blob:
                return await getattr(blob, operation)(*arguments, **options)

        return sync(client.loop, call)
