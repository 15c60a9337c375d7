"""Writes an object in parallel parts. It appears whole when the last request succeeds, or never."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from ...cache._base import Task, Workers, first_done
from ._backend import Backend
from .transport import library_errors

_HELD_BYTES = 2**27  # of parts on their way, unless two are more
_MAX_REQUESTS = 8

_workers = Workers(_MAX_REQUESTS)


def uploads_of(backend: Backend) -> "S3Uploads | None":
    from ._s3 import S3Backend

    return S3Uploads(backend) if isinstance(backend, S3Backend) else None


class S3Uploads:
    """Through s3fs, which adds the user's options, such as encryption, and its own retries."""

    max_parts = 10_000

    def __init__(self, backend: Backend) -> None:
        self._backend, self._describe = backend, backend.describe

    @property
    def _client(self) -> Any:
        return self._backend.target

    def upload(self, path: str, parts: Iterable[bytes], *, size: int) -> str:
        """Returns the new version."""
        upload: dict[str, str] = {}
        sent: list[Task[dict[str, Any]]] = []
        pending: list[Task[dict[str, Any]]] = []
        try:
            for number, part in enumerate(parts, 1):
                if len(part) == size:
                    return self._call("put_object", path, Body=part)["ETag"].strip('"')
                if not upload:
                    upload["UploadId"] = self._call("create_multipart_upload", path)["UploadId"]
                sent.append(self._send_part(path, number, part, upload))
                pending.append(sent[-1])
                if len(pending) >= max(2, min(_MAX_REQUESTS, _HELD_BYTES // len(part))):
                    done_part = first_done(pending) or pending[0]
                    done_part.result()
                    pending.remove(done_part)
            manifest = {"Parts": [task.result() for task in sent]}
            done = self._call("complete_multipart_upload", path, MultipartUpload=manifest, **upload)
        except BaseException:
            for task in sent:
                task.cancel()
            if upload:
                with suppress(OSError):
                    self._call("abort_multipart_upload", path, **upload)
            raise
        return str(done.get("ETag", "")).strip('"')

    def abort_unfinished(self, folder: str, is_litter: Callable[[str], bool]) -> None:
        """What killed writers left in the folder, by name. It is hidden, but is charged for."""
        bucket, _, key = folder.partition("/")
        prefix = key and f"{key}/"
        with library_errors(self._describe(folder), retried=True):
            found = self._client.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
        for upload in found.get("Uploads", ()):
            if upload["Key"].startswith(prefix) and is_litter(upload["Key"][len(prefix) :]):
                path = f"{bucket}/{upload['Key']}"
                self._call("abort_multipart_upload", path, UploadId=upload["UploadId"])

    def _send_part(
        self, path: str, number: int, part: bytes, upload: dict[str, str]
    ) -> Task[dict[str, Any]]:
        def send() -> dict[str, Any]:
            reply = self._call("upload_part", path, PartNumber=number, Body=part, **upload)
            receipt = {"PartNumber": number, "ETag": reply["ETag"]}
            if algorithm := self._client.s3_additional_kwargs.get("ChecksumAlgorithm"):
                receipt[f"Checksum{algorithm}"] = reply[f"Checksum{algorithm}"]
            return receipt

        return _workers.submit(send)

    def _call(self, operation: str, path: str, **options: Any) -> dict[str, Any]:
        bucket, _, key = path.partition("/")
        with library_errors(self._describe(path), retried=True):
            return self._client.call_s3(operation, Bucket=bucket, Key=key, **options)
