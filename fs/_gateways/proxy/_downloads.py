"""The reply to a GET or HEAD of one object: its conditions, its range and its headers."""

import re
from email.utils import formatdate
from typing import NamedTuple

from aiohttp import web

from ..._objects import RemoteBlob
from .._tree import modified_at
from ._refusals import Refusal

_RANGE = re.compile(r"(?ia)bytes=\s*(\d{0,30})-(\d{0,30})\s*")


class Download(NamedTuple):
    status: int
    headers: dict[str, str]
    blob: RemoteBlob
    span: range


Reply = web.Response | Download


def download(
    request: web.BaseRequest, blob: RemoteBlob, etag: str, extra: dict[str, str] | None = None
) -> Reply:
    modified = modified_at(blob.entry)
    headers = (extra or {}) | {
        "ETag": f'"{etag}"',
        "Last-Modified": formatdate(modified or 0, usegmt=True),  # S3 clients need one
        "Accept-Ranges": "bytes",
    }
    if _is_unchanged(request, etag, modified):
        return web.Response(status=304, headers=headers)
    validators = [headers["ETag"]] + [headers["Last-Modified"]] * bool(modified)
    span = None
    if request.headers.get("If-Range", headers["ETag"]) in validators:
        span = requested_span(request.headers.get("Range", ""), blob.size)
    if span:
        headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{blob.size}"
    status, span = (206, span) if span else (200, range(blob.size))
    # Never the store's type: a page among the files must not run as the proxy's own.
    headers |= {"Content-Type": "application/octet-stream", "Content-Length": str(len(span))}
    if request.method == "HEAD":
        return web.Response(status=status, headers=headers)
    return Download(status, headers, blob, span)


def requested_span(header: str, size: int) -> range | None:
    """None for the whole object. As on S3, that also answers several ranges, or a garbled one."""
    match = _RANGE.fullmatch(header)
    first, last = match.groups() if match else ("", "")
    if not (first or last) or (first and last and int(last) < int(first)):
        return None
    if first:
        span = range(int(first), min(int(last) + 1, size) if last else size)
    else:
        span = range(max(0, size - int(last)), size)
    if span.start >= span.stop:
        message = f"The range lies past the object's {size} bytes."
        raise Refusal(416, "InvalidRange", message, {"Content-Range": f"bytes */{size}"})
    return span


def is_wanted_version(request: web.BaseRequest, etag: str) -> bool:
    return bool({etag, "*"} & _tags(request.headers.get("If-Match", "*")))


def _is_unchanged(request: web.BaseRequest, etag: str, modified: float | None) -> bool:
    """Whether the client has this version already. Refuses if it insists on another."""
    limit = None if "If-Match" in request.headers else request.if_unmodified_since
    is_too_new = modified and limit and int(modified) > limit.timestamp()
    if is_too_new or not is_wanted_version(request, etag):
        raise Refusal(412, "PreconditionFailed", "The object has changed; start again.")
    if known := request.headers.get("If-None-Match"):
        return bool({etag, "*"} & _tags(known.replace('W/"', '"')))
    since = request.if_modified_since
    return bool(modified and since and int(modified) <= since.timestamp())


def _tags(header: str) -> set[str]:
    """S3 clients may leave out the quotes."""
    return {tag.strip().strip('"') for tag in header.split(",")}
