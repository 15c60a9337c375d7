"""Checks that a reply holds the bytes that were asked for, of the version that was opened."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ...cache._blocks import RangeIgnoredError
from ._backend import Body
from ._info import ObjectInfo
from .transport import TransientError, changed_error, status_error

if TYPE_CHECKING:
    from .transport import Reply

_CONTENT_RANGE = re.compile(r"bytes[ =](?:(\d+)-(\d+)|\*)/(\d+|\*)")


def range_header(entry: ObjectInfo, start: int, stop: int | None) -> dict[str, str]:
    if stop is None or (start, stop) == (0, entry.size):
        return {}
    return {"Range": f"bytes={start}-{stop - 1}"}


def total_size(status: int, headers: Mapping[str, str]) -> int | None:
    if status == 200:
        length = headers.get("Content-Length", "")
        return int(length) if length.isdecimal() else None
    match = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
    return int(match[3]) if match and match[3] != "*" else None


def refusal(reply: "Reply", url: str) -> OSError:
    reply.close()
    error = status_error(url, reply.status)
    if isinstance(error, TransientError) and reply.headers.get("Retry-After", "").isdecimal():
        error.wait_seconds = float(reply.headers["Retry-After"])
    return error


def body_of(
    reply: "Reply", url: str, entry: ObjectInfo, start: int, stop: int | None, *, same: bool | None
) -> Body:
    """`same` says whether the reply is of the entry's version; None if it does not tell."""
    if reply.status not in (200, 206, 404, 410, 412, 416):
        raise refusal(reply, url)
    sent = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
    size = total_size(reply.status, reply.headers)
    resized = None not in (size, entry.size) and size != entry.size
    if reply.status >= 400 or same is False or resized:
        error = changed_error(url)
    elif reply.status == 200:
        error = RangeIgnoredError(url) if range_header(entry, start, stop) else None
    elif not sent or not sent[1] or int(sent[1]) != start:
        error = OSError(f"{url}: the store sent other bytes than those from {start} on")
    else:
        error = None  # a reply that stops early is resumed
    if error:
        reply.close()
        raise error
    return Body(reply.read, reply.close, pinned=bool(same))
