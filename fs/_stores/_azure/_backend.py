"""Azure Blob Storage, by its REST API. adlfs finds the account and its credentials."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from ....cache._base import on_first_use
from ....cache._counting import CacheStats
from .._backend import Request, Target
from .._buckets import BucketBackend, Page, Query
from .._info import FOLDER, ObjectInfo
from .._refusals import Refusal
from .._renewal import Renewal
from .._replies import MalformedError, http_date, parse_xml, range_header, size_in, total_size
from ..transport import public_url
from ._account import Account

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

    from ..transport import Transport

_VERSION_MARK = "?versionid="
_PACKINGS = ("gzip", "deflate")  # which Azure's own client unpacks
_FOLDER_FLAGS = ("hdi_isfolder", "is_directory")


class AzureBackend(BucketBackend):
    def __init__(self, spec: Target, stats: CacheStats) -> None:
        super().__init__(spec, stats)
        self._renewal = Renewal("AZURE_")

    def start_afresh(self) -> None:
        super().start_afresh()
        self._known_account: Account | None = None

    @property
    def _account(self) -> Account:
        if not (account := self._known_account):
            account = self._known_account = Account(self.target)
        return account

    @property
    def is_direct(self) -> bool:
        return self._account.is_understood

    def address(self, path: str) -> tuple[str, str, str | None]:
        path, _, version = path.partition(_VERSION_MARK)
        container, _, blob = path.lstrip("/").partition("/")
        return container, blob, version or None

    @on_first_use
    def root(self) -> str:
        return _root_of(self.target)  # the account may come from many options and variables

    def version_of(self, info: Mapping[str, Any]) -> str | None:
        return str(info["etag"]).strip('"') if info.get("etag") else None

    # Requests.

    def get_request(
        self, path: str, entry: ObjectInfo | None, start: int, stop: int | None
    ) -> Request | None:
        if not self.is_direct or not self.address(path)[1]:
            return None
        headers = range_header(entry, start, stop)
        if entry and entry.version:
            headers["If-Match"] = f'"{entry.version}"'
        request = self._blob_request("GET", path, headers)
        return request._replace(decode=bool(entry) and entry.size is None)

    def _blob_request(self, method: str, path: str, headers: Mapping[str, str]) -> Request:
        container, blob, version = self.address(path)
        query = {"versionid": version} if version else {}
        return self._request(method, f"{container}/{blob}", query, headers, self.describe(path))

    def page_request(self, query: Query, name: str) -> Request:
        parameters = {
            "restype": "container",
            "comp": "list",
            "include": "metadata",  # which marks folders
            "prefix": query.prefix,
            "delimiter": "" if query.deep else "/",
            "maxresults": str(query.limit or ""),
            **(query.cursor or {}),
        }
        given = {field: value for field, value in parameters.items() if value}
        return self._request("GET", query.bucket, given, {}, name)

    def can_scan(self, query: Query) -> bool:
        return self.is_direct and not query.after  # its pages can only be taken from the start

    def covered_up_to(self, last: str) -> str:
        return last.partition("/")[0]  # with a hierarchical namespace, "/" sorts before all else

    def _request(
        self,
        method: str,
        route: str,
        query: Mapping[str, str],
        headers: Mapping[str, str],
        name: str,
    ) -> Request:
        url, headers = self._account.prepare(method, route, query, headers, name)
        return Request(method, url, headers, self._transport, name, follow=False)

    @on_first_use
    def _transport(self) -> "Transport":
        from ..transport import SILENCE_SECONDS, Transport

        return Transport(self.stats, silence=self.options.get("read_timeout") or SILENCE_SECONDS)

    # Replies.

    def learn_from(self, path: str, request: Request, refusal: Refusal, *, asked_at: float) -> bool:
        if not refusal.is_denial:
            return False
        account = self._account
        if account.heed_challenge(refusal.headers.get("WWW-Authenticate", ""), asked_at=asked_at):
            return True
        # Only a new token can show whether `az login` has been run since.
        return self._renewal.attempt(self._renew, asked_at=asked_at, expired=account.uses_tokens)

    def _renew(self) -> None:
        target = self.build_target() if self.spec.instance is None else self.target
        # The variables may now name another account, whose blobs are other objects.
        if _root_of(target) == self.root:
            self._target, self._known_account = target, None

    def stat_object(self, path: str) -> ObjectInfo:
        reply = self.require(path, lambda: self._blob_request("HEAD", path, {}))
        reply.close()
        return self.entry_in_reply(reply.status, reply.headers)

    def entry_in_reply(self, status: int, headers: Mapping[str, str]) -> ObjectInfo:
        if any(headers.get(f"x-ms-meta-{flag}") == "true" for flag in _FOLDER_FLAGS):
            return FOLDER
        created, version = headers.get("x-ms-creation-time"), headers.get("x-ms-version-id")
        return self._entry(headers.get, total_size(status, headers), created, version)

    def _entry(
        self,
        field: Callable[[str], str | None],
        size: int | None,
        created: str | None,
        version: str | None,
    ) -> ObjectInfo:
        tag = (field("Etag") or "").strip('"')
        info = {
            "size": None if (field("Content-Encoding") or "").lower() in _PACKINGS else size,
            "etag": tag and f'"{tag}"',
            "last_modified": http_date(field("Last-Modified")),
            "creation_time": http_date(created),
        }
        return self.entry_of(
            info | {"version_id": version} if self.options.get("version_aware") else info
        )

    def is_same(self, path: str, entry: ObjectInfo, headers: Mapping[str, str]) -> bool | None:
        found = headers.get("ETag", "").strip('"')
        return found == entry.version if found and entry.version else None

    def parse_page(self, query: Query, document: bytes) -> Page:
        root, _ = parse_xml(document, "EnumerationResults")
        rows = [self._row(element) for element in root.iterfind("Blobs/*")]
        marker = root.findtext("NextMarker")
        return Page(rows, {"marker": marker} if marker else None)

    def _row(self, element: "Element") -> tuple[str, ObjectInfo]:
        if (name := element.find("Name")) is None:
            raise MalformedError("a blob has no name")
        key = unquote(name.text or "") if name.get("Encoded") == "true" else name.text or ""
        flags = {it.tag.lower() for it in element.iterfind("Metadata/*") if it.text == "true"}
        if element.tag == "BlobPrefix" or key.endswith("/") or flags.intersection(_FOLDER_FLAGS):
            return key, FOLDER
        found = {it.tag: it.text for it in element.iterfind("Properties/*")}
        size, version = size_in(found.get("Content-Length")), element.findtext("VersionId")
        return key, self._entry(found.get, size, found.get("Creation-Time"), version)


def _root_of(fs: Any) -> str:
    return f"az+{public_url(fs.service_client.url).rstrip('/')}"
