"""S3's multipart uploads."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from .._backend import Backend
from .._s3 import S3Backend
from ..transport import library_errors
from ._parts import Part, Upload, Uploads


class S3Uploads(Uploads):
    _is_direct_refused = False  # by a store that takes no CRC32, or a policy that wants a hash

    @classmethod
    def serves(cls, backend: Backend, folder: str) -> bool:
        return isinstance(backend, S3Backend)

    def abort_unfinished(self, folder: str, is_litter: Callable[[str], bool]) -> None:
        """They are hidden, but are charged for."""
        bucket, _, key = folder.partition("/")
        prefix = key and f"{key}/"
        with library_errors(self._backend.describe(folder), retried=True):
            found = self._client.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
        for upload in found.get("Uploads", ()):
            if upload["Key"].startswith(prefix) and is_litter(upload["Key"][len(prefix) :]):
                self._step(self._abort, Upload(f"{bucket}/{upload['Key']}", 0, upload["UploadId"]))

    def _put_whole(self, upload: Upload, data: bytes) -> str | None:
        return self._backend.version_of(self._call("put_object", upload, Body=data))

    def _begin(self, upload: Upload) -> str:
        return self._call("create_multipart_upload", upload)["UploadId"]

    def _send(self, upload: Upload, part: Part) -> dict[str, Any]:
        receipt: dict[str, Any] = {"PartNumber": part.number}
        if tag := self._send_directly(upload, part):
            return receipt | {"ETag": tag}
        reply = self._call("upload_part", upload, Body=part.data, **receipt)
        if algorithm := self._client.s3_additional_kwargs.get("ChecksumAlgorithm"):
            receipt[f"Checksum{algorithm}"] = reply[f"Checksum{algorithm}"]
        return receipt | {"ETag": reply["ETag"]}

    def _send_directly(self, upload: Upload, part: Part) -> str | None:
        """One attempt in native code, which leaves the GIL to the training loop. Gives the ETag."""
        backend = cast(S3Backend, self._backend)
        if self._is_direct_refused:
            return None
        with suppress(OSError):
            if request := backend.part_request(upload.path, upload.token, part.number, part.data):
                reply = request.send()
                reply.close()
                self._is_direct_refused |= reply.status in (400, 403, 501)
                return reply.headers.get("ETag") if reply.status == 200 else None
        return None

    def _finish(self, upload: Upload, receipts: list[Any]) -> str | None:
        done = self._call("complete_multipart_upload", upload, MultipartUpload={"Parts": receipts})
        return self._backend.version_of(done)

    def _abort(self, upload: Upload) -> None:
        self._call("abort_multipart_upload", upload)

    def _call(self, operation: str, upload: Upload, **options: Any) -> dict[str, Any]:
        bucket, _, key = upload.path.partition("/")
        options |= {"UploadId": upload.token} if upload.token else {}
        return self._client.call_s3(operation, Bucket=bucket, Key=key, **options)
