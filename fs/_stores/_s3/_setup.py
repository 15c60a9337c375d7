"""What s3fs's options, AWS's variables and its config files say about reaching the store.

botocore takes a good part of a second to import, so it reads the files only if they mention the
setting in question.
"""

import base64
import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from ....cache._base import on_first_use
from .._table import require_client
from ..transport import library_errors

# With any other option, s3fs's own client signs the requests.
_KNOWN_OPTIONS = frozenset(
    """
    anon key secret token username password profile endpoint_url use_ssl client_kwargs config_kwargs
    s3_additional_kwargs requester_pays version_aware local_expiry_check cache_regions asynchronous
    loop default_block_size default_cache_type default_fill_cache max_concurrency fixed_upload_size
    use_listings_cache listings_expiry_time max_paths
    """.split()  # noqa: SIM905
)
_KNOWN_CLIENT_OPTIONS = frozenset(
    """
    endpoint_url region_name verify use_ssl aws_access_key_id aws_secret_access_key
    aws_session_token
    """.split()  # noqa: SIM905
)
_KNOWN_CONFIG = frozenset(
    """
    region_name signature_version s3 use_dualstack_endpoint use_fips_endpoint proxies client_cert
    connect_timeout read_timeout retries max_pool_connections tcp_keepalive parameter_validation
    request_checksum_calculation response_checksum_validation connector_args
    """.split()  # noqa: SIM905
)
_HARMLESS_CONNECTOR_OPTIONS = {"keepalive_timeout", "force_close", "use_dns_cache", "ttl_dns_cache"}
_READ_ARGUMENTS = {
    "RequestPayer": "x-amz-request-payer",
    "ExpectedBucketOwner": "x-amz-expected-bucket-owner",
    "SSECustomerAlgorithm": "x-amz-server-side-encryption-customer-algorithm",
    "SSECustomerKey": "x-amz-server-side-encryption-customer-key",
    "SSECustomerKeyMD5": "x-amz-server-side-encryption-customer-key-MD5",
}
_SPECIAL_BUCKET = re.compile(r"^arn:|--[a-z]+-s3$|\.mrap$")  # each kind is signed its own way
_HOST_LABEL = re.compile(r"[a-z0-9][a-z0-9-]{1,61}[a-z0-9]")
_REGION = re.compile(r"(?!us-iso|eu-iso|eusc-|fips-)[a-z]+(-[a-z]+)+-\d+")


class Origin(NamedTuple):
    """Where a bucket's requests go."""

    scheme: str
    host: str
    base: str  # the path that leads to the bucket, without a final slash


class Setup:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options
        self.client_options: Mapping[str, Any] = options.get("client_kwargs") or {}
        self.config: Mapping[str, Any] = options.get("config_kwargs") or {}
        self._files = read_aws_files()
        self.given_endpoint = options.get("endpoint_url") or self.client_options.get("endpoint_url")
        self.endpoint: str | None = self.given_endpoint or self._configured_endpoint()

    def _configured_endpoint(self) -> str | None:
        ignored = os.environ.get("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "").lower() == "true"
        if ignored or self.config.get("ignore_configured_endpoint_urls"):
            return None
        if "endpoint_url" not in self._files and not self.options.get("session"):
            return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        session = self._session
        from botocore.configprovider import ConfiguredEndpointProvider

        with library_errors("the AWS config file"):
            if session.get_config_variable("ignore_configured_endpoint_urls"):
                return None
            scoped = session.get_scoped_config()
            return ConfiguredEndpointProvider(session.full_config, scoped, "s3").provide()

    @on_first_use
    def _session(self) -> Any:
        return self.options.get("session") or new_session(self.options.get("profile"))

    def _setting(self, name: str, variable: str = "") -> Any:
        if value := os.environ.get(variable):
            return value
        if not (self.options.get("session") or re.search(rf"(?im)^\s*{name}\s*[=:]", self._files)):
            return None
        session = self._session
        with library_errors("the AWS config file"):
            return session.get_config_variable(name)

    def _is_on(self, name: str) -> bool:
        found = self._s3_config.get(name, self.config.get(name))
        if found is None and name != "use_accelerate_endpoint":
            found = self._setting(name, f"AWS_{name.upper()}")
        return str(found).lower() == "true"

    @on_first_use
    def _s3_config(self) -> Mapping[str, Any]:
        return {**(self._setting("s3") or {}), **(self.config.get("s3") or {})}

    @property
    def given_region(self) -> str | None:
        return self.client_options.get("region_name") or self.config.get("region_name")

    @on_first_use
    def region(self) -> str:
        return self.given_region or self._setting("region", "AWS_DEFAULT_REGION") or "us-east-1"

    @property
    def is_anonymous(self) -> bool:
        unsigned = type(self.config.get("signature_version")).__name__ == "UNSIGNED"
        return bool(self.options.get("anon")) or unsigned

    @on_first_use
    def needs_own_connections(self) -> bool:
        """Whether an option is about aiohttp's connections, for which ours cannot stand in."""
        connector = self.config.get("connector_args") or {}
        special = self.config.get("proxies_config") or self.config.get("http_session_cls")
        return bool(special or connector.keys() - _HARMLESS_CONNECTOR_OPTIONS)

    @on_first_use
    def _needs_client_to_sign(self) -> bool:
        version = self.config.get("signature_version") or self._s3_config.get("signature_version")
        return bool(
            _given(self.options) - _KNOWN_OPTIONS
            or _given(self.client_options) - _KNOWN_CLIENT_OPTIONS
            or _given(self.config) - _KNOWN_CONFIG
            or not (self.is_anonymous or version in (None, "s3v4", "v4"))
        )

    @on_first_use
    def has_usual_uploads(self) -> bool:
        """Whether a CRC32 and an unsigned body are all that a part needs, as by AWS's defaults."""
        name = "request_checksum_calculation"
        checksums = self.config.get(name) or self._setting(name, f"AWS_{name.upper()}")
        return not (
            str(checksums).lower() == "when_required"
            or self._s3_config.get("payload_signing_enabled")
            or "ChecksumAlgorithm" in (self.options.get("s3_additional_kwargs") or {})
        )

    @on_first_use
    def transport_options(self) -> dict[str, Any]:
        verify = self.client_options.get("verify")
        if verify is None:
            verify = self._setting("ca_bundle", "AWS_CA_BUNDLE")
        if verify is None:
            verify = os.environ.get("REQUESTS_CA_BUNDLE")
        certificate = self.config.get("client_cert")
        options = {
            "verify": False if verify is False else None,
            "ca_bundle": os.fspath(verify) if verify and verify is not True else None,
            "proxies": self.config.get("proxies"),
            "client_cert": (certificate, None) if isinstance(certificate, str) else certificate,
            "silence": self.config.get("read_timeout"),
        }
        return {name: value for name, value in options.items() if value is not None}

    def arguments(self, *, listing: bool) -> dict[str, Any]:
        """What goes with every read or listing, as botocore names it."""
        given = dict(self.options.get("s3_additional_kwargs") or {})
        if self.options.get("requester_pays"):
            given["RequestPayer"] = "requester"
        names = [name for name in _READ_ARGUMENTS if not (listing and name.startswith("SSE"))]
        return {name: given[name] for name in names if given.get(name)}

    def headers(self, *, listing: bool) -> dict[str, str]:
        given = self.arguments(listing=listing)
        if (key := given.get("SSECustomerKey")) and "SSECustomerKeyMD5" not in given:
            key = key.encode() if isinstance(key, str) else key
            checksum = hashlib.md5(key, usedforsecurity=False).digest()
            given["SSECustomerKey"] = base64.b64encode(key).decode()
            given["SSECustomerKeyMD5"] = base64.b64encode(checksum).decode()
        return {_READ_ARGUMENTS[name]: value for name, value in given.items()}

    def origin(self, bucket: str, region: str) -> Origin | None:
        """None where it takes botocore's rules to tell."""
        if self._needs_client_to_sign or _SPECIAL_BUCKET.search(bucket):
            return None
        style = self._s3_config.get("addressing_style")
        is_label = bool(_HOST_LABEL.fullmatch(bucket))
        accelerate = self._is_on("use_accelerate_endpoint")
        if self.endpoint:
            url = urlsplit(self.endpoint)
            host = url.netloc.rpartition("@")[2].lower()
            host = host.removesuffix(":443" if url.scheme == "https" else ":80")
            if accelerate or "s3-accelerate" in host or url.scheme not in ("http", "https"):
                return None
            origin, in_host = Origin(url.scheme, host, url.path.rstrip("/")), style == "virtual"
            if in_host and (not is_label or re.match(r"[\d.]+(:|$)|\[", host)):
                return None
        else:
            fips, dual = self._is_on("use_fips_endpoint"), self._is_on("use_dualstack_endpoint")
            if not _REGION.fullmatch(region) or (accelerate and (fips or not is_label)):
                return None
            service = "s3-accelerate" if accelerate else "s3-fips" if fips else "s3"
            domain = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
            labels = (service, "dualstack" if dual else "", "" if accelerate else region, domain)
            secure = self.client_options.get("use_ssl", self.options.get("use_ssl", True))
            origin = Origin("https" if secure else "http", ".".join(filter(None, labels)), "")
            in_host = accelerate or (is_label and style != "path")
        if in_host:
            return origin._replace(host=f"{bucket}.{origin.host}")
        return origin._replace(base=f"{origin.base}/{quote(bucket, safe='')}")


def _given(options: Mapping[str, Any]) -> set[str]:
    return {name for name, value in options.items() if value is not None}


def new_session(profile: str | None) -> Any:
    require_client("s3", "botocore")
    from botocore.session import Session

    return Session(profile=profile)


def read_aws_files() -> str:
    """Both files may hold settings and keys."""
    text = ""
    for variable, name in (
        ("AWS_CONFIG_FILE", "config"),
        ("AWS_SHARED_CREDENTIALS_FILE", "credentials"),
    ):
        with suppress(OSError):
            path = os.path.expanduser(os.environ.get(variable) or f"~/.aws/{name}")
            text += Path(path).read_text(errors="replace") + "\n"
    return text
