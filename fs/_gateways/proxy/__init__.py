"""A read-only endpoint that speaks S3, plain HTTP and the Hub's download protocol."""

from ._server import serve

__all__ = ["serve"]
