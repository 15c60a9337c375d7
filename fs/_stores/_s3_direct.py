"""Signed S3 requests for one object, without building a client.

A botocore client takes most of a second to build and milliseconds of CPU for each request. This
covers plain set-ups only; the backend turns to s3fs for anything else, or on any surprise.
"""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest

from ...cache._base import ForkSafeLock, on_first_use
from ...cache._counting import CacheStats
from .transport import Reply, Transport, library_errors

_HOST_NAME = re.compile(r"[a-z0-9](?:[a-z0-9]|-(?!-))*[a-z0-9]")  # "--" marks special buckets
_REGION = re.compile(r"(?!cn-|us-gov-|us-iso|eu-iso|eusc-)[a-z]+(-[a-z]+)+-\d+")


class DirectS3:
    def __init__(self, options: Mapping[str, Any], endpoint: str | None, stats: CacheStats) -> None:
        self._options, self._endpoint = options, endpoint
        self._transport = Transport(stats, ca_bundle=os.environ.get("AWS_CA_BUNDLE"))
        self._regions: dict[str, str] = {}  # by bucket, where the store has corrected us
        self._lock = ForkSafeLock()

    def request(
        self, method: str, bucket: str, key: str, headers: Mapping[str, str], *, name: str
    ) -> Reply | None:
        """None if this object needs a full client."""
        for _ in range(2):
            with library_errors(name), self._lock:
                region = self._regions.get(bucket) or self._default_region
                if not (url := self._url(bucket, key, region)):
                    return None
                request = AWSRequest(method, url, dict(headers))
                if not self._options.get("anon"):
                    S3SigV4Auth(self._frozen_credentials(), "s3", region).add_auth(request)
            signed = dict(request.headers.items())
            reply = self._transport.request(method, url, signed, name=name, follow=False)
            if reply.status in (200, 206, 404, 412, 416, 429) or reply.status >= 500:
                return reply
            reply.close()
            if reply.headers.get("x-amz-bucket-region", region) == region:
                break
            self._regions[bucket] = reply.headers["x-amz-bucket-region"]
        return None

    def _url(self, bucket: str, key: str, region: str) -> str | None:
        if bucket.startswith("arn:") or {".", ".."} & set(key.split("/")):
            return None  # HTTP libraries would fold the dots away
        if self._endpoint:
            return f"{self._endpoint.rstrip('/')}/{quote(bucket)}/{quote(key)}"
        if _HOST_NAME.fullmatch(bucket) and _REGION.fullmatch(region):
            return f"https://{bucket}.s3.{region}.amazonaws.com/{quote(key)}"
        return None

    @on_first_use
    def _session(self) -> Any:
        from botocore.session import Session

        return Session(profile=self._options.get("profile"))

    @on_first_use
    def _default_region(self) -> str:
        given = self._options.get("client_kwargs", {}).get("region_name")
        region = given or os.environ.get("AWS_DEFAULT_REGION")
        return region or self._session.get_config_variable("region") or "us-east-1"

    @on_first_use
    def _credentials(self) -> Any:
        from botocore.credentials import Credentials, EnvProvider

        if key := self._options.get("key"):
            return Credentials(key, self._options.get("secret"), self._options.get("token"))
        from_variables = None if self._options.get("profile") else EnvProvider().load()
        return from_variables or self._session.get_credentials()

    def _frozen_credentials(self) -> Any:
        if not self._credentials:
            raise PermissionError("no AWS credentials were found, and anon is not set")
        return self._credentials.get_frozen_credentials()
