"""S3 and its look-alikes. Every read carries If-Match, and its reply's ETag is compared too."""

import base64
import os
import re
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from ....cache._base import on_first_use
from ....cache._counting import CacheStats
from .._backend import Request, Target
from .._buckets import BucketBackend, Page, Query
from .._info import ObjectInfo
from .._refusals import Refusal, xml_field
from .._renewal import Renewal
from .._replies import http_date, range_header, total_size
from .._table import require_client
from ..transport import public_url
from ._credentials import Credentials
from ._pages import guess_cursor, page_parameters, parse_page
from ._setup import Origin, Setup, read_aws_files
from ._signing import BODY_HEADER, signed_headers

if TYPE_CHECKING:
    from ..transport import Transport
    from ._client_signing import ClientSigner

_VERSION_MARK = "?versionId="
_REGION = re.compile("[a-z0-9-]{1,63}")  # it may become part of a host name
_EXPIRED_CODES = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired", "InvalidAccessKeyId")


class S3Backend(BucketBackend):
    def __init__(self, spec: Target, stats: CacheStats) -> None:
        super().__init__(spec, stats)
        self._setup = Setup(named := self.named_options())
        if self._setup.endpoint and not self._setup.given_endpoint:
            self.options["endpoint_url"] = self._setup.endpoint  # the client must agree
        self._lists_ids = bool(named.get("version_aware"))
        self._sends_if_match = not named.get("local_expiry_check")
        self._credentials, self._renewal = Credentials(self._setup), Renewal("AWS_", read_aws_files)
        self._regions: dict[str, str] = {}  # by bucket, where the store has corrected us
        self._origins: dict[tuple[str, str], Origin | None] = {}  # by bucket and region

    @property
    def is_direct(self) -> bool:
        return not self._setup.needs_own_connections

    def without_scheme(self, url: str) -> str:
        return re.sub("^s3a?://", "", url).strip("/")

    def url(self, path: str) -> str:
        return f"s3://{path}"

    def describe(self, path: str) -> str:
        return self.url(path)

    def at_version(self, path: str, keyword: str, version: object) -> str | None:
        if keyword == "version_id" and version and self._lists_ids and _VERSION_MARK not in path:
            return f"{path}{_VERSION_MARK}{version}"
        return None

    def address(self, path: str) -> tuple[str, str, str | None]:
        path, _, version = path.partition(_VERSION_MARK)
        bucket, _, key = path.partition("/")
        if path.startswith("arn:"):  # which holds slashes of its own
            bucket, key, _ = self.target.split_path(path)  # pyright: ignore[reportAttributeAccessIssue]
        return bucket, key, version or None

    @on_first_use
    def root(self) -> str:
        if endpoint := self._setup.endpoint:
            return f"s3+{public_url(endpoint).rstrip('/')}"
        region = self._setup.given_region or os.environ.get("AWS_DEFAULT_REGION", "")
        partition = re.match("cn|us-gov|us-iso|eu-iso|eusc", region)  # each has its own buckets
        return f"s3+{partition[0]}:/" if partition else "s3:/"

    def version_of(self, info: Mapping[str, Any]) -> str | None:
        return str(info.get("ETag") or "").strip('"') or None

    # Requests.

    def get_request(
        self, path: str, entry: ObjectInfo | None, start: int, stop: int | None
    ) -> Request | None:
        if not self.is_direct:
            return None
        headers, version = range_header(entry, start, stop), entry and entry.version
        # A version's id pins it already, and some servers hold If-Match against the latest.
        if version and self._sends_if_match and self.is_listed(path) and version[:2] != "W/":
            headers["If-Match"] = f'"{version}"'
        return self._object_request("GET", path, headers)

    def _object_request(self, method: str, path: str, headers: Mapping[str, str]) -> Request | None:
        bucket, key, version = self.address(path)
        query = {"versionId": version} if version else {}
        return self._request(method, bucket, key, query, headers, self.url(path)) if key else None

    def part_request(self, path: str, upload_id: str, number: int, data: bytes) -> Request | None:
        """For a multipart upload. None where only the client knows what the user asks of one."""
        (bucket, key, _), setup = self.address(path), self._setup
        if not (self.is_direct and setup.has_usual_uploads and self._origin(bucket)[1]):
            return None
        checksum = base64.b64encode(zlib.crc32(data).to_bytes(4)).decode()
        headers = {BODY_HEADER: "UNSIGNED-PAYLOAD", "x-amz-checksum-crc32": checksum}
        query = {"partNumber": str(number), "uploadId": upload_id}
        return self._request("PUT", bucket, key, query, headers, self.url(path))._replace(body=data)

    def page_request(self, query: Query, name: str) -> Request:
        parameters = page_parameters(query, versions=self._lists_ids)
        return self._request("GET", query.bucket, "", parameters, {}, name)

    def _request(
        self,
        method: str,
        bucket: str,
        key: str,
        query: Mapping[str, str],
        headers: Mapping[str, str],
        name: str,
    ) -> Request:
        transport, setup = self._transport, self._setup
        follow = "/." not in f"/{key}"  # only without redirects is a ".." in a key sent as it is
        region, origin = self._origin(bucket)
        if not origin:
            url, headers = self._client_signer.prepare(
                method, bucket, key, query, headers, region=self._regions.get(bucket), name=name
            )
            return Request(method, url, headers, transport, name, follow)
        path = f"{origin.base}/{quote(key)}" if key else origin.base or "/"
        text = "&".join([f"{field}={quote(it, safe='')}" for field, it in sorted(query.items())])
        headers = {**(self._read_headers if key else setup.headers(listing=True)), **headers}
        if not setup.is_anonymous:
            keys = self._credentials.keys(name)
            stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
            headers = signed_headers(
                method, origin.host, path, text, headers, keys=keys, region=region, stamp=stamp
            )
        url = f"{origin.scheme}://{origin.host}{path}{text and '?'}{text}"
        return Request(method, url, headers, transport, name, follow)

    def _origin(self, bucket: str) -> tuple[str, Origin | None]:
        region = self._regions.get(bucket) or self._setup.region
        if (bucket, region) not in self._origins:
            self._origins[bucket, region] = self._setup.origin(bucket, region)
        return region, self._origins[bucket, region]

    @on_first_use
    def _read_headers(self) -> dict[str, str]:
        return self._setup.headers(listing=False)

    @on_first_use
    def _client_signer(self) -> "ClientSigner":
        from ._client_signing import ClientSigner

        return ClientSigner(self._setup, self.build_target)

    @on_first_use
    def _transport(self) -> "Transport":
        from ..transport import Transport

        require_client("s3", "botocore")  # so that the need does not depend on the credentials
        return Transport(self.stats, **self._setup.transport_options)

    # Replies.

    def learn_from(self, path: str, request: Request, refusal: Refusal, *, asked_at: float) -> bool:
        if region := self._other_region(request, refusal):
            self._regions[self.address(path)[0]] = region
            return True
        if refusal.is_denial:
            expired = refusal.code in _EXPIRED_CODES
            return not self._setup.is_anonymous and self._renewal.attempt(
                self._forget_keys, asked_at=asked_at, expired=expired
            )
        if (tag := request.headers.get("If-Match")) and self._mishandles(path, tag, refusal):
            self._sends_if_match = False
            return True
        return False

    def _other_region(self, request: Request, refusal: Refusal) -> str | None:
        """The bucket's region, if the store names one that the request was not meant for."""
        region = refusal.headers.get("x-amz-bucket-region") or xml_field(refusal.body, "Region")
        if refusal.status not in (301, 302, 307, 400, 403) or not _REGION.fullmatch(region):
            return None
        if signature := request.headers.get("Authorization"):
            return None if f"/{region}/" in signature else region
        return None if self._setup.endpoint or f".{region}." in request.url else region

    def _mishandles(self, path: str, tag: str, refusal: Refusal) -> bool:
        """Some servers, such as VAST, refuse If-Match. Others never find that it matches."""
        if refusal.status == 412:
            with suppress(FileNotFoundError):
                return self.stat_object(path).version == tag.strip('"')
        return refusal.status == 501 or (refusal.status in (400, 405) and not refusal.is_passing)

    def _forget_keys(self) -> None:
        self._credentials.forget()
        self._client_signer.start_afresh()
        self.drop_target()

    def stat_object(self, path: str) -> ObjectInfo:
        answer = self.ask(path, lambda: self._object_request("HEAD", path, {}))
        if isinstance(answer, Refusal) and answer.status in (301, 400, 401, 403, 405, 501):
            # A reply to HEAD has no body, and so no cause.
            answer = self.ask(path, lambda: self.get_request(path, None, 0, 1))
            if isinstance(answer, Refusal) and answer.status == 416:  # it is empty
                answer = self.ask(path, lambda: self.get_request(path, None, 0, None))
        if isinstance(answer, Refusal):
            raise self.error_for(path, answer)
        answer.close()
        return self.entry_in_reply(answer.status, answer.headers)

    def entry_in_reply(self, status: int, headers: Mapping[str, str]) -> ObjectInfo:
        info = {
            "size": total_size(status, headers),
            "ETag": headers.get("ETag", ""),
            "StorageClass": headers.get("x-amz-storage-class", "STANDARD"),
            "VersionId": headers.get("x-amz-version-id"),
            "ContentType": headers.get("Content-Type"),
        }
        if modified := http_date(headers.get("Last-Modified")):
            info["LastModified"] = modified
        return self.entry_of(info)

    def is_same(self, path: str, entry: ObjectInfo, headers: Mapping[str, str]) -> bool | None:
        found = headers.get("ETag", "").strip('"')
        return found == entry.version if found and entry.version else None

    def can_scan(self, query: Query) -> bool:
        is_partial = query.after or query.prefix[-1:] not in ("", "/")
        return self.is_direct and not (is_partial and query.bucket.endswith("--x-s3"))

    def parse_page(self, query: Query, document: bytes) -> Page:
        return parse_page(document)

    def guess_cursor(self, document: bytes) -> Mapping[str, str] | None:
        return guess_cursor(document)
