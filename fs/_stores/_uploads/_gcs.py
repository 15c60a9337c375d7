"""GCS's resumable uploads, whose parts go in order. Unfinished ones expire after a week."""

from typing import Any

from fsspec.asyn import sync

from .._backend import Backend
from .._gcs import GcsBackend
from ..transport import library_errors
from ._parts import Part, Upload, Uploads

_CONTENT_TYPE = "application/octet-stream"
_APPENDING_CHECKS = ("_should_use_grpc_write_path", "_is_zonal_bucket")  # newer gcsfs first


class GcsUploads(Uploads):
    max_requests = 1

    @classmethod
    def serves(cls, backend: Backend, folder: str) -> bool:
        """Not where gcsfs appends to the object, since readers would see it grow."""
        if not isinstance(backend, GcsBackend):
            return False
        client: Any = backend.target
        with library_errors(backend.describe(folder), retried=True):
            for check in (getattr(client, it) for it in _APPENDING_CHECKS if hasattr(client, it)):
                return not sync(client.loop, check, backend.address(folder)[0])
        return True

    def _put_whole(self, upload: Upload, data: bytes) -> str | None:
        from gcsfs.core import simple_upload

        bucket, key, _ = self._client.split_path(upload.path)
        return self._backend.version_of(self._call(simple_upload, bucket, key, data) or {})

    def _begin(self, upload: Upload) -> str:
        from gcsfs.core import initiate_upload

        return self._call(initiate_upload, *self._client.split_path(upload.path)[:2])

    def _send(self, upload: Upload, part: Part) -> Any:
        from gcsfs.core import upload_chunk

        where = (part.offset, upload.size, _CONTENT_TYPE)
        return self._call(upload_chunk, upload.token, part.data, *where)

    def _finish(self, upload: Upload, receipts: list[Any]) -> str | None:
        if not (version := self._backend.version_of(receipts[-1] or {})):
            raise OSError("the store took the last part without making the object; save it again")
        return version

    def _abort(self, upload: Upload) -> None:
        self._client.call("DELETE", upload.token)

    def _call(self, function: Any, *arguments: Any) -> Any:
        return sync(self._client.loop, function, self._client, *arguments)
