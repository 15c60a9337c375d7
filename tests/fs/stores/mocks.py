"""S3, GCS, Azure and the Hub's buckets on loopback, enough for their own fsspec clients too.

Unlike the emulators, these hold any key, list in small pages, and can be made to misbehave.
Keys are relative to the one bucket, which is named "bucket".
"""

import hashlib
import json
from urllib.parse import quote, quote_plus, unquote
from xml.sax.saxutils import escape

import fsspec

from tests.support.reading import cached
from tests.support.servers import gcs_options
from tests.support.web import Hub, Site, ranged

DATE = "Wed, 01 Jan 2025 00:00:00 GMT"
JSON = {"Content-Type": "application/json"}
XML = {"Content-Type": "application/xml"}


class Bucket(Site):
    page_size, root = 1000, "bucket"

    def __init__(self):
        super().__init__()
        self.extra_headers = {}  # by key

    def ours(self, options=None, **settings):
        return cached(self.protocol, self.options() | (options or {}), **settings)

    def theirs(self, **options):
        options = self.options() | {"use_listings_cache": False} | options
        return fsspec.filesystem(self.protocol, skip_instance_cache=True, **options)

    def tag(self, key):
        return hashlib.md5(self.files[key]).hexdigest()

    def page(self, prefix, delimiter, after, limit=None):
        """Keys, folders, and the name to go on after if more is left."""
        rows = {}
        for key in sorted(self.files):
            if key.startswith(prefix):
                head, slash, _ = key[len(prefix) :].partition("/")
                is_folder = bool(delimiter and slash)
                rows[f"{prefix}{head}/" if is_folder else key] = is_folder
        names = [name for name in sorted(rows) if name > after]
        shown = names[: min(self.page_size, int(limit or 1000))]
        last = shown[-1] if len(shown) < len(names) else None
        return [it for it in shown if not rows[it]], [it for it in shown if rows[it]], last

    def send(self, request, key, headers):
        if request.headers.get("If-Match", headers["ETag"]) != headers["ETag"]:
            return 412, {}, b""
        headers = headers | {"Last-Modified": DATE} | self.extra_headers.get(key, {})
        return ranged(request, headers, self.files[key])


class S3(Bucket):
    protocol = "s3"

    def options(self):
        return {"endpoint_url": self.endpoint}

    @staticmethod
    def error(status, code, message="No."):
        body = f"<Error><Code>{code}</Code><Message>{escape(message)}</Message></Error>"
        return status, XML, body.encode()

    @staticmethod
    def is_listing(request):
        return "list-type" in request.query

    def answer(self, request):
        key = unquote(request.path).removeprefix("/bucket").removeprefix("/")
        if not key:
            return self._list(request.query)
        if key not in self.files:
            return self.error(404, "NoSuchKey")
        return self.send(request, key, {"ETag": f'"{self.tag(key)}"'})

    def _list(self, query):
        after = bytes.fromhex(query.get("continuation-token", "")).decode()
        keys, folders, last = self.page(
            query.get("prefix", ""),
            query.get("delimiter"),
            after or query.get("start-after", ""),
            query.get("max-keys"),
        )
        text = "<EncodingType>url</EncodingType>"
        text += f"<IsTruncated>{'true' if last else 'false'}</IsTruncated>"
        if last:
            text += f"<NextContinuationToken>{last.encode().hex()}</NextContinuationToken>"
        for key in keys:
            text += (
                f"<Contents><Key>{quote_plus(key)}</Key><ETag>&quot;{self.tag(key)}&quot;</ETag>"
                f"<LastModified>2025-01-01T00:00:00.000Z</LastModified>"
                f"<Size>{len(self.files[key])}</Size></Contents>"
            )
        for name in folders:
            text += f"<CommonPrefixes><Prefix>{quote_plus(name)}</Prefix></CommonPrefixes>"
        space = "http://s3.amazonaws.com/doc/2006-03-01/"
        return 200, XML, f'<ListBucketResult xmlns="{space}">{text}</ListBucketResult>'.encode()


class Gcs(Bucket):
    protocol = "gs"

    def options(self):
        return gcs_options(self.endpoint)

    @staticmethod
    def error(status, code, message="No."):
        error = {"code": status, "message": message, "errors": [{"reason": code}]}
        return status, JSON, json.dumps({"error": error}).encode()

    @staticmethod
    def is_listing(request):
        return request.path.endswith("/bucket/o")

    def answer(self, request):
        if self.is_listing(request):
            return self._list(request.query)
        key = unquote(request.path.partition("/bucket/o/")[2])
        generation = str(self.stamps.get(key))
        if key not in self.files or request.query.get("generation", generation) != generation:
            return self.error(404, "notFound")
        if request.query.get("alt") != "media":
            return 200, JSON, json.dumps(self._item(key)).encode()
        headers = {"ETag": "opaque", "x-goog-generation": generation}
        return self.send(
            request, key, headers | {"x-goog-hash": f"crc32c=A==, md5={self.tag(key)}"}
        )

    def _item(self, key):
        item = {"kind": "storage#object", "bucket": "bucket", "name": key}
        item |= {"size": str(len(self.files[key])), "generation": str(self.stamps[key])}
        item["md5Hash"] = self.tag(key)
        packing = self.extra_headers.get(key, {}).get("Content-Encoding")
        return item | {"updated": "2025-01-01T00:00:00.000Z", "contentEncoding": packing}

    def _list(self, query):
        keys, folders, last = self.page(
            query.get("prefix", ""),
            query.get("delimiter"),
            query.get("pageToken") or query.get("startOffset", ""),
            query.get("maxResults"),
        )
        page = {"kind": "storage#objects", "items": list(map(self._item, keys))}
        page |= {"prefixes": folders} | ({"nextPageToken": last} if last else {})
        return 200, JSON, json.dumps(page).encode()


class Azure(Bucket):
    protocol = "az"

    def options(self):
        account = f"AccountName=tests;AccountKey=czNjcmV0;BlobEndpoint={self.endpoint}/tests"
        return {"connection_string": account}

    @staticmethod
    def error(status, code, message="No."):
        return status, XML | {"x-ms-error-code": code}, S3.error(status, code, message)[2]

    @staticmethod
    def is_listing(request):
        return request.query.get("comp") == "list"

    def answer(self, request):
        if self.is_listing(request):
            return self._list(request.query)
        key = unquote(request.path.partition("/bucket/")[2])
        if key not in self.files:
            return self.error(404, "BlobNotFound")
        if span := request.headers.get("x-ms-range"):
            request.headers["Range"] = span
        return self.send(
            request, key, {"ETag": f'"{self.tag(key)}"', "x-ms-blob-type": "BlockBlob"}
        )

    def _list(self, query):
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter", "")
        after = bytes.fromhex(query.get("marker", "")).decode()
        keys, folders, last = self.page(prefix, delimiter, after, query.get("maxresults"))
        text = "".join(f"<BlobPrefix><Name>{escape(it)}</Name></BlobPrefix>" for it in folders)
        for key in keys:
            extra = self.extra_headers.get(key, {})
            flag = "<hdi_isfolder>true</hdi_isfolder>" * ("x-ms-meta-hdi_isfolder" in extra)
            text += (
                f"<Blob><Name>{escape(key)}</Name><Properties><Etag>{self.tag(key)}</Etag>"
                f"<Last-Modified>{DATE}</Last-Modified><BlobType>BlockBlob</BlobType>"
                f"<Content-Length>{len(self.files[key])}</Content-Length>"
                f"<Content-Encoding>{extra.get('Content-Encoding', '')}</Content-Encoding>"
                f"</Properties><Metadata>{flag}</Metadata></Blob>"
            )
        text = (
            f'<EnumerationResults ContainerName="bucket" ServiceEndpoint="{self.endpoint}">'
            f"<Prefix>{escape(prefix)}</Prefix><Delimiter>{delimiter}</Delimiter>"
            f"<Blobs>{text}</Blobs><NextMarker>{(last or '').encode().hex()}</NextMarker>"
            "</EnumerationResults>"
        )
        return 200, XML, b"\xef\xbb\xbf" + text.encode()


class HubBucket(Bucket):
    """Files redirect to an address that is made from their hash."""

    protocol, root = "hf", "buckets/org/bucket"

    def options(self):
        return {"endpoint": self.endpoint, "token": False}

    @staticmethod
    def error(status, code, message="No."):
        return status, {"X-Error-Code": code, "X-Error-Message": message}, b""

    @staticmethod
    def is_listing(request):
        return "/tree" in request.path

    def answer(self, request):
        route = request.path.removeprefix("/api").removeprefix(f"/{self.root}")
        verb, _, key = unquote(route[1:]).partition("/")
        if verb == "tree":
            return self._list(request, key)
        if not verb:
            about = {"id": "org/bucket", "private": False, "size": 0, "totalFiles": 0}
            return 200, JSON, json.dumps(about | {"createdAt": "2025-01-01T00:00:00.000Z"}).encode()
        if verb == "resolve" and key in self.files:
            return 302, {"Location": f"/{self.root}/content/{self.tag(key)}"}, b""
        for name, data in self.files.items():
            if verb == "content" and self.tag(name) == key:
                return ranged(request, {"ETag": f'"stored-{key}"'}, data)
        return self.error(404, "EntryNotFound")

    def _list(self, request, prefix):
        deep = request.query.get("recursive", "true").lower() == "true"
        is_folder = not deep and any(key.startswith(f"{prefix}/") for key in self.files)
        prefix += "/" * (is_folder and prefix not in self.files)
        keys, folders, last = self.page(prefix, not deep, request.query.get("cursor", ""))
        rows = [{"type": "directory", "path": name[:-1]} for name in folders]
        for key in keys:
            size = len(self.files[key])
            rows.append({"type": "file", "path": key, "size": size, "xetHash": self.tag(key)})
        following = f"{self.endpoint}{request.path}?recursive={deep}&cursor={quote(last or '')}"
        link = {"Link": f'<{following}>; rel="next"'} if last else {}
        return 200, JSON | link, json.dumps(rows).encode()


class HubRepository(Bucket, Hub):
    """Each `put` is a commit, and the files' own addresses are on `storage`."""

    protocol, root = "hf", "org/m"
    options, error, is_listing = (
        HubBucket.options,
        vars(HubBucket)["error"],
        vars(HubBucket)["is_listing"],
    )

    def __init__(self, storage):
        Hub.__init__(self, storage)

    def put(self, name, data):
        super().put(name, data)
        self.commit(self.root, dict(self.files))
        return data

    def answer(self, request):
        if request.path == f"/api/models/{self.root}":
            request = request._replace(path=f"{request.path}/revision/main")
        return super().answer(request)
