"""Google Cloud Storage, by its JSON API. gcsfs supplies the credentials."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode

from ...cache._base import on_first_use
from ...cache._counting import CacheStats
from ._backend import Body, Request, Target
from ._buckets import BucketBackend, Page, Query
from ._info import FOLDER, ObjectInfo
from ._refusals import Refusal
from ._renewal import Renewal
from ._replies import (
    MalformedError,
    http_date,
    parse_json,
    range_header,
    read_page,
    size_in,
    total_size,
)
from ._table import require_client
from .transport import changed_error, library_errors, public_url

if TYPE_CHECKING:
    from .transport import Transport

_GENERATION = re.compile(r"(?:#|\?generation=)([0-9]+)$")
_LISTED_FIELDS = (
    "nextPageToken,prefixes,items(name,size,generation,metageneration,etag,md5Hash,crc32c,"
    "updated,timeCreated,contentType,contentEncoding,storageClass)"
)


class GcsBackend(BucketBackend):
    def __init__(self, spec: Target, stats: CacheStats) -> None:
        super().__init__(spec, stats)
        self._named = self.named_options()
        self._renewal = Renewal("GOOGLE_", _saved_login)
        self._zonal: set[str] = set()  # buckets whose bytes come over gRPC only

    @on_first_use
    def is_direct(self) -> bool:  # pyright: ignore[reportIncompatibleMethodOverride]
        has_certificate = os.environ.get("GOOGLE_API_USE_CLIENT_CERTIFICATE", "").lower() == "true"
        session = self._named.get("session_kwargs") or {}
        return not (has_certificate or session.keys() - {"trust_env", "timeout"})

    def without_scheme(self, url: str) -> str:
        return re.sub("^(gs|gcs)(://|::)", "", url)

    def address(self, path: str) -> tuple[str, str, str | None]:
        bucket, _, key = path.lstrip("/").partition("/")
        if self._named.get("version_aware") and (found := _GENERATION.search(key)):
            return bucket, key[: found.start()], found[1]
        return bucket, key, None

    @on_first_use
    def root(self) -> str:
        endpoint = self._named.get("endpoint_url") or os.environ.get("STORAGE_EMULATOR_HOST")
        endpoint = endpoint or (self._endpoint if self._domain != "googleapis.com" else None)
        return f"gs+{public_url(endpoint).rstrip('/')}" if endpoint else "gs:/"

    @on_first_use
    def _domain(self) -> str:
        return os.environ.get("GOOGLE_CLOUD_UNIVERSE_DOMAIN") or "googleapis.com"

    @on_first_use
    def _endpoint(self) -> str:
        given = self._named.get("endpoint_url") or os.environ.get("STORAGE_EMULATOR_HOST")
        if not given or given == "default":
            return f"https://storage.{self._domain}"
        return (given if "://" in given else f"http://{given}").rstrip("/")

    def version_of(self, info: Mapping[str, Any]) -> str | None:
        return str(info["generation"]) if info.get("generation") else None

    def entry_of(self, info: Mapping[str, Any]) -> ObjectInfo:
        if info.get("contentEncoding") == "gzip":  # served unpacked and whole, whatever we ask
            info = {**info, "size": None}
        return super().entry_of(info)

    # Requests.

    def get_request(
        self, path: str, entry: ObjectInfo | None, start: int, stop: int | None
    ) -> Request | None:
        bucket, key, generation = self.address(path)
        if not self.is_direct or not key or bucket in self._zonal:
            return None
        query = {"alt": "media", "generation": entry.version if entry else generation}
        route = f"download/storage/v1/b/{quote(bucket)}/o/{_escaped(key)}"
        return self._request(route, query, range_header(entry, start, stop), self.describe(path))

    def page_request(self, query: Query, name: str) -> Request:
        parameters = {
            "prefix": query.prefix,
            "delimiter": None if query.deep else "/",
            "startOffset": query.after,
            "maxResults": query.limit or 1000,
            "fields": _LISTED_FIELDS,
            **(query.cursor or {}),
        }
        return self._request(f"storage/v1/b/{quote(query.bucket)}/o", parameters, {}, name)

    def _request(
        self, route: str, query: dict[str, Any], headers: dict[str, str], name: str
    ) -> Request:
        transport, payer = self._transport, self._named.get("requester_pays")
        if self._named.get("token") != "anon" or payer:  # gcsfs takes a second to import
            with library_errors(name):
                client: Any = self.target
                client.credentials.apply(headers)
            query["userProject"] = client.project if payer is True else payer
        text = urlencode({field: it for field, it in query.items() if it}, quote_via=quote)
        url = f"{self._endpoint}/{route}{text and '?'}{text}"
        return Request("GET", url, headers, transport, name, decode=True)

    @on_first_use
    def _transport(self) -> "Transport":
        from .transport import Transport

        require_client("gs", "gcsfs")
        return Transport(self.stats)

    # Replies.

    def learn_from(self, path: str, request: Request, refusal: Refusal, *, asked_at: float) -> bool:
        return (
            refusal.is_denial
            and self._named.get("token") != "anon"
            and self._renewal.attempt(
                self.drop_target, asked_at=asked_at, expired=refusal.status == 401
            )
        )

    def error_for(self, path: str, refusal: Refusal) -> OSError:
        if refusal.status == 400 and re.search("(?i)zonal|rapid|appendable", refusal.message):
            self._zonal.add(self.address(path)[0])
        return super().error_for(path, refusal)

    def stat_object(self, path: str) -> ObjectInfo:
        (bucket, key, generation), name = self.address(path), self.describe(path)
        route = f"storage/v1/b/{quote(bucket)}/o/{_escaped(key)}"
        reply = self.require(
            path, lambda: self._request(route, {"generation": generation}, {}, name)
        )
        try:
            return self._entry_in(parse_json(read_page(reply, name)))
        except MalformedError:
            raise OSError(f"{name}: the answer is not from GCS; check the endpoint") from None

    def _entry_in(self, item: object) -> ObjectInfo:
        if not isinstance(item, dict) or not isinstance(item.get("name"), str):
            raise MalformedError("an object has no name")
        info = item | {"size": size_in(item.get("size", 0)), "type": "file"}
        for field, source in (("mtime", "updated"), ("ctime", "timeCreated")):
            with suppress(KeyError, ValueError):
                info[field] = datetime.fromisoformat(item[source])
        return self.entry_of(info)

    def parse_page(self, query: Query, document: bytes) -> Page:
        if not isinstance(page := parse_json(document), dict):
            raise MalformedError("it is no JSON object")
        rows = [(prefix, FOLDER) for prefix in page.get("prefixes") or ()]
        for item in page.get("items") or ():
            entry = self._entry_in(item)
            # As in gcsfs, a search shows the key "folder/", and a folder's own listing does not.
            is_marker = item["name"].endswith("/") and not query.deep
            rows.append((item["name"], FOLDER if is_marker else entry))
        token = page.get("nextPageToken")
        return Page(rows, {"pageToken": token} if token else None)

    def entry_in_reply(self, status: int, headers: Mapping[str, str]) -> ObjectInfo:
        encodings = (headers.get("x-goog-stored-content-encoding"), headers.get("Content-Encoding"))
        info = {
            "size": None if "gzip" in encodings else total_size(status, headers),
            "generation": headers.get("x-goog-generation"),
            "metageneration": headers.get("x-goog-metageneration"),
            "contentType": headers.get("Content-Type"),
            "storageClass": headers.get("x-goog-storage-class"),
            "etag": headers.get("ETag"),
        }
        for kind, checksum in re.findall(r"(crc32c|md5)=([^,\s]+)", headers.get("x-goog-hash", "")):
            info["md5Hash" if kind == "md5" else kind] = checksum
        if written := http_date(headers.get("Last-Modified")):  # a generation is written once
            text = written.strftime("%Y-%m-%dT%H:%M:%S.000Z")
            info |= {"mtime": written, "ctime": written, "updated": text, "timeCreated": text}
        return self.entry_of(info)

    def is_same(self, path: str, entry: ObjectInfo, headers: Mapping[str, str]) -> bool | None:
        """The request names the generation, so a reply that does not is taken at its word."""
        found = headers.get("x-goog-generation", entry.version)
        return found == entry.version if entry.version else None

    @property
    def holds_replies(self) -> bool:
        return not self.is_direct or bool(self._zonal)

    def open(self, path: str, entry: ObjectInfo, start: int, stop: int | None) -> Body:
        bucket = self.address(path)[0]
        if self.is_direct and bucket not in self._zonal:
            try:
                return super().open(path, entry, start, stop)
            except OSError:
                if bucket not in self._zonal:
                    raise
        pin = {"generation": entry.version} if entry.version else {}
        with self.calling(path):
            try:
                data: Any = self.target.cat_file(path, start=start or None, end=stop, **pin)
            except FileNotFoundError:
                raise changed_error(self.describe(path)) from None
        # Checked afterwards too, since not every release of gcsfs passes the generation on.
        if stop is None:
            return Body.of(data, pinned=False)
        return self.checked(path, entry, data, start, stop, pinned=False)


def _escaped(key: str) -> str:
    return quote(key, safe="")


def _saved_login() -> object:
    """Changes when `gcloud auth application-default login` is run, or a key file is replaced."""
    folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    saved = f"{folder}/application_default_credentials.json"
    with suppress(OSError):
        return os.stat(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or saved).st_mtime_ns
    return None
