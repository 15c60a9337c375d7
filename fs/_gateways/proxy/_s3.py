"""The reading half of S3's path-style API, which plain HTTP clients can use as well."""

import base64
import os
import re
import threading
import time
from bisect import bisect_right
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import quote
from xml.sax.saxutils import escape

from aiohttp import web
from cachetools import TTLCache

from ....cache._base import digest
from ..._stores import ObjectInfo
from .._tree import Tree, modified_at
from ._downloads import Reply, download, is_wanted_version
from ._listing import Row, rows_of
from ._refusals import Refusal, bad_request, no_such_file, not_served
from ._shares import Share, find_share, require_safe

_PAGE_KEYS = 1000
_PAGED_LISTINGS, _PAGING_SECONDS = 8, 60
_PLAIN_TAG = re.compile(r'"?([\w.:+=-]+)"?', re.ASCII)
_NOT_XML = re.compile("[\0-\x1f\ufffe\uffff]")
# Answering one of these with the object, or with a listing, would pass for the real thing.
_OTHER_QUESTIONS = frozenset(
    """
    acl attributes cors encryption legal-hold lifecycle logging notification object-lock partNumber
    policy replication retention tagging torrent uploadId uploads versionId versioning versions
    website
    """.split()  # noqa: SIM905
)


class S3Api:
    def __init__(self, shares: list[Share]) -> None:
        self._shares = shares
        # A listing is kept while it is paged through, or each page would cost as much as all.
        self._paged: TTLCache[object, list[Row]] = TTLCache(_PAGED_LISTINGS, _PAGING_SECONDS)
        self._paged_lock = threading.Lock()

    def answer(self, request: web.BaseRequest, place: str) -> Reply:
        """`place` is the decoded path, without its first slash."""
        if _OTHER_QUESTIONS.intersection(request.query):
            raise Refusal(501, "NotImplemented", "The proxy only reads and lists current objects.")
        bucket, _, key = place.partition("/")
        if not place:
            return self._list_buckets()
        if key or (not request.query and self._is_top_file(place)):
            return self._object(request, place)
        require_safe(bucket)
        if not any(it.place.partition("/")[0] in ("", bucket) for it in self._shares):
            raise not_served()
        if request.method == "HEAD":
            return web.Response()
        if "location" in request.query:
            return _document("LocationConstraint", "")
        return self._list_objects(bucket, request.query)

    def _is_top_file(self, place: str) -> bool:
        """Whether a file stands where a bucket would, as one at the top of a web server does."""
        with suppress(Refusal, FileNotFoundError):
            tree, name = find_share(self._shares, place)
            return tree.file_or_folder(name).entry.is_file
        return False

    def _object(self, request: web.BaseRequest, place: str) -> Reply:
        tree, name = find_share(self._shares, place.removesuffix("/"))
        if place.endswith("/") or not (found := tree.file(name)):
            raise no_such_file()
        blob = tree.open(found)
        if not is_wanted_version(request, _etag(found.entry, blob.version)):
            # The client may have heard of a newer version than the cache has.
            if not (found := tree.file(name, as_of=time.time())):
                raise no_such_file()
            blob = tree.open(found)
        return download(request, blob, _etag(found.entry, blob.version))

    def _list_buckets(self) -> web.Response:
        names = sorted({it.place.partition("/")[0] for it in self._shares} - {""})
        buckets = (_elements(Name=name, CreationDate=_stamp(0)) for name in names)
        body = "".join(f"<Bucket>{it}</Bucket>" for it in buckets)
        return _document("ListAllMyBucketsResult", f"<Buckets>{body}</Buckets>")

    def _list_objects(self, bucket: str, query: Mapping[str, str]) -> web.Response:
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter", "")
        if not re.fullmatch("[0-9]{1,10}", most := query.get("max-keys", str(_PAGE_KEYS))):
            raise bad_request("max-keys must be a whole number.")
        token, count = query.get("continuation-token"), min(int(most), _PAGE_KEYS)
        after = query.get("start-after") or query.get("marker", "")
        serial, after = _read_token(token) if token else (os.urandom(8).hex(), after)
        with self._paged_lock:
            rows = self._paged.pop(question := (serial, bucket, prefix, delimiter), None)
        rows = rows or rows_of(self._shares, bucket, prefix, delimiter)
        start = bisect_right(rows, after, key=lambda row: row.key)
        page = rows[start : start + count]
        has_more = bool(page) and start + count < len(rows)
        is_encoded = query.get("encoding-type") == "url"

        def spell(key: str | None) -> str | None:
            return quote(key) if key and is_encoded else key

        items = [_elements(Key=spell(key), **facts) for key, facts in _describe(page)]
        folders = [_elements(Prefix=spell(row.key)) for row in page if not row.file]
        head = _elements(
            Name=bucket,
            Prefix=spell(prefix),
            Delimiter=spell(delimiter or None),
            MaxKeys=count,
            EncodingType="url" if is_encoded else None,
            IsTruncated=str(has_more).lower(),
        )
        if query.get("list-type") == "2":
            head += _elements(
                KeyCount=len(items) + len(folders),
                StartAfter=spell(query.get("start-after")),
                ContinuationToken=token,
                NextContinuationToken=_make_token(serial, page[-1].key) if has_more else None,
            )
            if has_more:
                with self._paged_lock:
                    self._paged[question] = rows
        else:
            following = spell(page[-1].key) if has_more else None
            head += _elements(Marker=spell(after), NextMarker=following)
        body = [f"<Contents>{it}</Contents>" for it in items]
        body += [f"<CommonPrefixes>{it}</CommonPrefixes>" for it in folders]
        return _document("ListBucketResult", head + "".join(body))


def _etag(entry: ObjectInfo, version: str) -> str:
    """The store's own, if it has one. Ours is shaped so that no client takes it for an MD5."""
    own = entry.version and _PLAIN_TAG.fullmatch(str(entry.fields.get("ETag") or ""))
    return own[1] if own else f"{digest(version, entry.size)}-1"


def _describe(page: list[Row]) -> list[tuple[str, dict[str, object]]]:
    """The page's files, with the size and tag that a HEAD of each would give."""
    by_tree: dict[Tree, dict[str, tuple[str, ObjectInfo]]] = {}
    for key, file in page:
        if file:
            by_tree.setdefault(file[0], {})[key] = file[1:]
    described: dict[str, dict[str, object]] = {}
    for tree, files in by_tree.items():
        for key, entry in zip(files, tree.as_opened(list(files.values())), strict=True):
            if not entry:
                continue
            size = entry.size
            if size is None and (found := tree.file(files[key][0])):
                size = tree.open(found).size
            described[key] = {
                "LastModified": _stamp(modified_at(entry) or 0),
                "ETag": entry.version and f'"{_etag(entry, entry.version)}"',
                "Size": size,
                "StorageClass": "STANDARD",
            }
    return sorted(described.items())


def _make_token(serial: str, after: str) -> str:
    return base64.urlsafe_b64encode(f"{serial}:{after}".encode()).decode()


def _read_token(token: str) -> tuple[str, str]:
    try:
        serial, after = base64.urlsafe_b64decode(token).decode().split(":", 1)
    except ValueError:
        raise bad_request("The continuation token is not this proxy's; list again.") from None
    return serial, after


def _stamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(seconds))


def _elements(**values: object) -> str:
    return "".join(
        f"<{name}>{_NOT_XML.sub(lambda it: f'&#{ord(it[0])};', escape(str(value)))}</{name}>"
        for name, value in values.items()
        if value is not None
    )


def _document(root: str, body: str) -> web.Response:
    opening = f'<{root} xmlns="http://s3.amazonaws.com/doc/2006-03-01/">'
    text = f'<?xml version="1.0" encoding="UTF-8"?>\n{opening}{body}</{root}>'
    return web.Response(text=text, content_type="application/xml")
