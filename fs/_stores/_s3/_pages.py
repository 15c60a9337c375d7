"""S3's listings: the parameters of a page, and its reply."""

import re
from contextlib import suppress
from datetime import datetime
from typing import Any
from urllib.parse import unquote_plus

from .._buckets import Page, Query
from .._info import FOLDER, ObjectInfo
from .._replies import MalformedError, parse_xml, size_in

_TOKEN = re.compile(rb"<NextContinuationToken>([\w+/=.:-]+)</")
_ROOTS = ("ListBucketResult", "ListBucketV2Result", "ListObjectsV2Output", "ListVersionsResult")


def page_parameters(query: Query, *, versions: bool) -> dict[str, str]:
    found = {"encoding-type": "url", "prefix": query.prefix}  # XML cannot hold every key
    found |= {"versions": ""} if versions else {"list-type": "2"}
    if not query.deep:
        found["delimiter"] = "/"
    if query.limit:
        found["max-keys"] = str(query.limit)
    if query.after and not query.cursor:
        found["key-marker" if versions else "start-after"] = query.after
    return found | dict(query.cursor or {})


def parse_page(document: bytes) -> Page:
    root, space = parse_xml(document, *_ROOTS)
    decode = unquote_plus if root.findtext(f"{space}EncodingType") == "url" else str
    rows: list[tuple[str, ObjectInfo]] = []
    for element in root:
        tag = element.tag[len(space) :]
        if tag in ("Contents", "Version"):
            row = {field.tag[len(space) :]: field.text or "" for field in element}
            if tag == "Contents" or row.get("IsLatest") == "true":
                rows.append((decode(row.get("Key", "")), _entry(row)))
        elif tag == "CommonPrefixes":
            rows += [(decode(prefix.text or ""), FOLDER) for prefix in element]
    if root.findtext(f"{space}IsTruncated", "").lower() != "true":
        return Page(rows, None)
    cursor = {
        "continuation-token": root.findtext(f"{space}NextContinuationToken"),
        "key-marker": decode(root.findtext(f"{space}NextKeyMarker", "")),
        "version-id-marker": root.findtext(f"{space}NextVersionIdMarker"),
    }
    if not any(cursor.values()):
        raise MalformedError("it is cut short, and does not say how to go on")
    return Page(rows, {name: value for name, value in cursor.items() if value})


def guess_cursor(document: bytes) -> dict[str, str] | None:
    """Only a token that needs no unescaping, as S3's own do not."""
    found = _TOKEN.search(document)
    return found and {"continuation-token": found[1].decode()}


def _entry(row: dict[str, str]) -> ObjectInfo:
    """Without `ObjectInfo.of`, which would take most of a listing's time."""
    fields: dict[str, Any] = {"ETag": row["ETag"]} if "ETag" in row else {}
    with suppress(KeyError, ValueError):
        stamp = datetime.fromisoformat(row["LastModified"])
        fields["LastModified"] = {"datetime": stamp.isoformat()}
    for name in ("StorageClass", "VersionId"):
        if name in row:
            fields[name] = row[name]
    fields["size"], fields["type"] = size_in(row.get("Size")), "file"
    return ObjectInfo(row.get("ETag", "").strip('"') or None, fields)
