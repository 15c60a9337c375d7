"""Any URL as a lazy, read-only folder, through FUSE."""

from ._session import mount

__all__ = ["mount"]
