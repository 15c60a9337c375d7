"""Requests to stores: the HTTP client, retries, and errors free of credentials."""

from ._client import Reply, Transport, headers_for
from ._errors import (
    HiddenError,
    ObjectChangedError,
    StoreUnreachableError,
    TransientError,
    changed_error,
    library_errors,
    missing_error,
    status_error,
    status_of,
)
from ._multiplexer import Get, Multiplexer, WholeReply
from ._pace import SILENCE_SECONDS
from ._patience import Patience, note_answer
from ._redaction import content_query, public_url, redact
from ._retries import Backoff, Hedger, with_retries
from ._routes import CONNECT_SECONDS

__all__ = [
    "CONNECT_SECONDS",
    "SILENCE_SECONDS",
    "Backoff",
    "Get",
    "Hedger",
    "HiddenError",
    "Multiplexer",
    "ObjectChangedError",
    "Patience",
    "Reply",
    "StoreUnreachableError",
    "TransientError",
    "Transport",
    "WholeReply",
    "changed_error",
    "content_query",
    "headers_for",
    "library_errors",
    "missing_error",
    "note_answer",
    "public_url",
    "redact",
    "status_error",
    "status_of",
    "with_retries",
]
