"""S3 and its look-alikes. Every read carries If-Match."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fsspec import AbstractFileSystem

from ...cache._base import on_first_use
from ...cache._counting import CacheStats
from ._backend import Backend, Body, Target
from ._info import FOLDER, ObjectInfo
from ._replies import body_of, range_header, refusal
from .transport import library_errors, missing_error, public_url, status_of

if TYPE_CHECKING:
    from ._s3_direct import DirectS3
    from .transport import Reply

_PLAIN_OPTIONS = {"anon", "key", "secret", "token", "profile", "endpoint_url", "client_kwargs"}
_PLAIN_OPTIONS |= {"default_block_size", "default_cache_type", "default_fill_cache", "asynchronous"}
_PLAIN_OPTIONS |= {"max_concurrency", "use_listings_cache", "listings_expiry_time"}
_PLAIN_CLIENT_OPTIONS = {"endpoint_url", "region_name"}
_SPECIAL_SETTINGS = re.compile(r"(?im)^\s*(s3\s*=|use_fips|use_dualstack|ca_bundle)")
_SPECIAL_VARIABLES = ("AWS_USE_FIPS_ENDPOINT", "AWS_USE_DUALSTACK_ENDPOINT")


class S3Backend(Backend):
    stats_find_folders = False  # that takes a listing, which opening a file has no need of
    lists_deeply = True

    def __init__(self, spec: Target, stats: CacheStats) -> None:
        super().__init__(spec, stats)
        self.lists_versions = not self.options.get("version_aware")
        self._client_options = self.options.get("client_kwargs") or {}
        settings = _read_aws_config()
        given = self.options.get("endpoint_url") or self._client_options.get("endpoint_url")
        self._endpoint: str | None = given or self._configured_endpoint(settings)
        if self._endpoint and not given:  # the client must agree, whenever it comes to be built
            self.options["endpoint_url"] = self._endpoint
        self._is_plain = not (
            self.options.keys() - _PLAIN_OPTIONS
            or self._client_options.keys() - _PLAIN_CLIENT_OPTIONS
            or _SPECIAL_SETTINGS.search(settings)
            or any(name in os.environ for name in _SPECIAL_VARIABLES)
        )

    def start_afresh(self) -> None:
        super().start_afresh()
        self._reading_client: Any = None

    def _configured_endpoint(self, settings: str) -> str | None:
        session = self.options.get("session")
        if os.environ.get("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "").lower() == "true":
            return None
        if "endpoint_url" not in settings and not session:
            return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        self._require_client()
        from botocore.configprovider import ConfiguredEndpointProvider
        from botocore.session import Session

        with library_errors("the AWS config file"):
            session = session or Session(profile=self.options.get("profile"))
            if session.get_config_variable("ignore_configured_endpoint_urls"):
                return None
            scoped = session.get_scoped_config()
            return ConfiguredEndpointProvider(session.full_config, scoped, "s3").provide()

    def _require_client(self) -> None:
        if not find_spec("botocore"):
            _ = self.target_class  # raises the error that names the extra

    @property
    def root_marker(self) -> str:
        return ""

    def strip(self, url: str) -> str:
        return re.sub("^s3a?://", "", url).strip("/")

    def url(self, path: str) -> str:
        return f"s3://{path}"

    def describe(self, path: str) -> str:
        return self.url(path)

    def is_pattern(self, path: str) -> bool:
        return super().is_pattern(path.partition("?versionId=")[0])

    @on_first_use
    def root(self) -> str:
        if self._endpoint:
            return f"s3+{public_url(self._endpoint).rstrip('/')}"
        region = self._client_options.get("region_name") or os.environ.get("AWS_DEFAULT_REGION", "")
        partition = re.match("cn|us-gov|us-iso|eu-iso|eusc", region)  # each has its own buckets
        return f"s3+{partition[0]}:/" if partition else "s3:/"

    def version_of(self, info: Mapping[str, Any]) -> str | None:
        return str(info.get("ETag") or "").strip('"') or None

    def lister(self) -> AbstractFileSystem:
        """An s3fs with a large pool, and without retries that would multiply ours."""
        with self._building:
            if self._reading_client is None:
                config = {"max_pool_connections": 256, "retries": {"total_max_attempts": 1}}
                config |= self.options.get("config_kwargs") or {}
                client: Any = self.build_target(config_kwargs=config, use_listings_cache=False)
                client.retries, self._reading_client = 1, client
        return self._reading_client

    def stat(self, path: str) -> ObjectInfo:
        url = self.describe(path)
        if "/" not in path:
            raise missing_error(url)
        reply = self._request("HEAD", path, {})
        if reply.status != 200:
            raise refusal(reply, url)
        reply.close()
        headers = reply.headers
        info = {
            "size": headers.get("Content-Length"),
            "ETag": headers.get("ETag", ""),
            "StorageClass": headers.get("x-amz-storage-class", "STANDARD"),
            "VersionId": headers.get("x-amz-version-id"),
            "ContentType": headers.get("Content-Type"),
        }
        with suppress(KeyError, ValueError):
            info["LastModified"] = parsedate_to_datetime(headers["Last-Modified"])
        return self.entry_of(info)

    def stat_folder(self, path: str) -> ObjectInfo:
        if not path:
            return FOLDER
        with self.calling(path):
            client: Any = self.lister()
            bucket, key, _ = client.split_path(path)
            found = client.call_s3(
                "list_objects_v2", Bucket=bucket, Prefix=key and f"{key}/", Delimiter="/", MaxKeys=1
            )
        if not key or found.get("Contents") or found.get("CommonPrefixes"):
            return FOLDER
        raise missing_error(self.describe(path))

    def open(self, path: str, entry: ObjectInfo, start: int, stop: int | None) -> Body:
        headers = range_header(entry, start, stop)
        # A version's id pins it already, and some servers hold If-Match against the latest.
        if entry.version and not entry.version.startswith("W/") and "?versionId=" not in path:
            headers["If-Match"] = f'"{entry.version}"'
        reply = self._request("GET", path, headers)
        found = self.version_of({"ETag": reply.headers.get("ETag")})
        same = found == entry.version if found and entry.version else None
        return body_of(reply, self.describe(path), entry, start, stop, same=same)

    @on_first_use
    def _direct(self) -> "DirectS3":
        self._require_client()
        from ._s3_direct import DirectS3

        return DirectS3(self.options, self._endpoint, self.stats)

    def _request(self, method: str, path: str, headers: Mapping[str, str]) -> "Reply":
        if self._is_plain and "?versionId=" not in path:
            bucket, _, key = path.partition("/")
            if reply := self._direct.request(
                method, bucket, key, headers, name=self.describe(path)
            ):
                return reply
        reply = self._request_through_client(method, path, headers)
        if reply.status < 400:
            self._is_plain = False
        return reply

    def _request_through_client(
        self, method: str, path: str, headers: Mapping[str, str]
    ) -> "Reply":
        from fsspec.asyn import sync
        from urllib3 import HTTPHeaderDict

        from .transport import Reply

        with self.calling(path):
            client: Any = self.lister()
            bucket, key, version_id = client.split_path(path)
            asked = {name.replace("-", ""): value for name, value in headers.items()}
            asked |= {"VersionId": version_id} if version_id else {}
            try:
                answer = client.call_s3(f"{method.lower()}_object", Bucket=bucket, Key=key, **asked)
            except OSError as error:
                if not (status := status_of(error)):
                    raise
                return Reply(status, {}, "", lambda _: b"", lambda: None)
        metadata, stream = answer["ResponseMetadata"], answer.get("Body")

        def read(count: int) -> Any:
            with library_errors(self.describe(path)):
                return sync(client.loop, _read_up_to, stream, count)

        def close() -> None:
            if stream:
                client.loop.call_soon_threadsafe(stream.close)

        reply_headers = HTTPHeaderDict(metadata["HTTPHeaders"])
        return Reply(metadata["HTTPStatusCode"], reply_headers, "", read, close)


async def _read_up_to(stream: Any, count: int) -> bytes:
    parts: list[bytes] = []
    while count and (part := await stream.read(count)):
        parts.append(part)
        count -= len(part)
    return b"".join(parts)


def _read_aws_config() -> str:
    """Both files may hold settings. They are only searched for words that call for botocore."""
    text = ""
    for variable, name in (
        ("AWS_CONFIG_FILE", "config"),
        ("AWS_SHARED_CREDENTIALS_FILE", "credentials"),
    ):
        with suppress(OSError):
            path = os.path.expanduser(os.environ.get(variable) or f"~/.aws/{name}")
            text += Path(path).read_text(errors="replace") + "\n"
    return text
