"""Scanning, indexing and compression for every format that is a stream of records."""

from ._framing import MAX_RESYNC_BYTES, ONLY_ZEROS, Framing, Scan, describe_foreign
from ._opener import record_opener

__all__ = ["MAX_RESYNC_BYTES", "ONLY_ZEROS", "Framing", "Scan", "describe_foreign", "record_opener"]
