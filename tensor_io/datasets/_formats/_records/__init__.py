"""Scanning, indexing and gzip for every format that is a stream of records."""

from ._plain import MAX_RESYNC_BYTES, Framing, Scan, describe_foreign
from ._record_format import record_format

__all__ = ["MAX_RESYNC_BYTES", "Framing", "Scan", "describe_foreign", "record_format"]
