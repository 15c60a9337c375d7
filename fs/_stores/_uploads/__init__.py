"""Writes an object in parts. It appears whole when the last request succeeds, or never."""

from .._backend import Backend
from ._parts import Uploads

__all__ = ["Uploads", "uploads_to"]


def uploads_to(backend: Backend, folder: str) -> Uploads | None:
    """None for a store that has no such way, or whose client is not the usual one."""
    from ._azure import AzureUploads
    from ._gcs import GcsUploads
    from ._s3 import S3Uploads

    kinds = (S3Uploads, AzureUploads, GcsUploads)
    return next((kind(backend) for kind in kinds if kind.serves(backend, folder)), None)
