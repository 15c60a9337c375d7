"""S3 and its look-alikes."""

from ._backend import S3Backend

__all__ = ["S3Backend"]
