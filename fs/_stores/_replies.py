"""Reads replies, and checks that they hold the bytes and the version that were asked for."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from ...cache._blocks import RangeIgnoredError
from ._backend import Body
from ._info import ObjectInfo
from .transport import changed_error

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

    from .transport import Reply

_CONTENT_RANGE = re.compile(r"bytes[ =](?:(\d+)-(\d+)|\*)/(\d+|\*)")
_MAX_PAGE_BYTES = 2**28


class MalformedError(Exception):
    """A document that should describe or list objects does not."""


def size_in(field: object) -> int:
    if not ((text := str(field).strip()).isdecimal() and len(text) < 20):
        raise MalformedError("an object has no size")
    return int(text)


def parse_json(document: bytes) -> Any:
    try:
        return json.loads(document)
    except (ValueError, RecursionError):
        raise MalformedError("it is not JSON") from None


def parse_xml(document: bytes, *roots: str) -> "tuple[Element, str]":
    """The root element, which must have one of these names, and the prefix of all tags."""
    from xml.etree import ElementTree

    try:
        root = ElementTree.fromstring(document.strip())
    except (ElementTree.ParseError, LookupError, ValueError):
        raise MalformedError("it is not XML") from None
    space, brace, name = root.tag.rpartition("}")
    if name not in roots:
        raise MalformedError(f"it starts with {name[:40]!r}")
    return root, space + brace


def range_header(entry: ObjectInfo | None, start: int, stop: int | None) -> dict[str, str]:
    if stop is None or (entry and (start, stop) == (0, entry.size)):
        return {}
    return {"Range": f"bytes={start}-{stop - 1}"}


def total_size(status: int, headers: Mapping[str, str]) -> int | None:
    if status == 200:
        length = headers.get("Content-Length", "")
        return int(length) if length.isdecimal() else None
    match = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
    return int(match[3]) if match and match[3] != "*" else None


def is_packed(headers: Mapping[str, str]) -> bool:
    return headers.get("Content-Encoding", "") not in ("identity", "")


@lru_cache(256)  # neighbours in a listing are often of the same second
def http_date(text: str | None) -> datetime | None:
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(text) if text else None
    return None


def read_page(reply: "Reply", url: str) -> bytes:
    """All of a reply that describes or lists objects."""
    parts, left = list[bytes](), _MAX_PAGE_BYTES
    try:
        while part := reply.read(2**20):
            parts.append(part)
            if (left := left - len(part)) < 0:
                raise OSError(f"{url}: one page of its listing exceeds 256 MiB; check the URL")
    finally:
        reply.close()
    return b"".join(parts)


def body_of(
    reply: "Reply", url: str, entry: ObjectInfo, start: int, stop: int | None, *, same: bool | None
) -> Body:
    """`same` says whether the reply is of the entry's version; None if it does not tell."""
    sent = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
    size = total_size(reply.status, reply.headers)
    resized = None not in (size, entry.size) and size != entry.size
    if same is False or resized:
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
