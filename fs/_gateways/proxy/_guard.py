"""Who may ask: the Host check on loopback, and the token."""

import hashlib
import hmac
import ipaddress
import re
import time
from base64 import b64decode
from contextlib import suppress
from datetime import datetime
from urllib.parse import quote, unquote_to_bytes

from aiohttp import web

from ._refusals import Refusal

_HOST = re.compile(r"(?:\[(?P<address>[^\]]+)\]|(?P<name>[^:]+))(?::\d+)?")
_SIGNATURE = re.compile(
    r"Credential=[^/,]*/(?P<scope>\d{8}/[^/,]*/s3/aws4_request), *"
    r"SignedHeaders=(?P<headers>[^,]+), *Signature=(?P<signature>[0-9a-f]{64})"
)
_SKEW_SECONDS = 900  # as on S3


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower().removesuffix(".") == "localhost"


class Guard:
    """Off loopback the proxy cannot know the names that lead to it, so there the token decides."""

    def __init__(self, *, host: str, on_loopback: bool, token: str | None) -> None:
        self._host, self._on_loopback = host.lower(), on_loopback
        self._token = (token or "").encode()

    def check_host(self, request: web.BaseRequest) -> None:
        """A web page can point a name of its own at 127.0.0.1, but cannot hide that name."""
        match = _HOST.fullmatch(request.headers.get("Host", "localhost"))
        name = (match["address"] or match["name"]).lower() if match else ""
        if self._on_loopback and not (is_loopback(name) or name == self._host):
            raise Refusal(
                403, "AccessDenied", "The Host header is not this proxy's; use its printed URL."
            )

    def check_token(self, request: web.BaseRequest) -> None:
        if not self._token:
            return
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        if scheme == "AWS4-HMAC-SHA256":
            _check_signature(request, given, self._token)
        elif not hmac.compare_digest(_password(scheme.lower(), given.strip()), self._token):
            raise Refusal(
                401,
                "AccessDenied",
                "This proxy needs its token, as a bearer token, a password or an S3 secret key.",
                {"WWW-Authenticate": 'Basic realm="millpond"'},
            )


def _password(scheme: str, given: str) -> bytes:
    with suppress(ValueError):
        if scheme == "basic":
            return b64decode(given).partition(b":")[2]
    return _as_sent(given) if scheme == "bearer" else b""


def _check_signature(request: web.BaseRequest, given: str, secret: bytes) -> None:
    """Version 4 of AWS's signature. Any key id and region will do."""
    match, stamp = _SIGNATURE.fullmatch(given), request.headers.get("X-Amz-Date", "")
    if match:
        key = b"AWS4" + secret
        for part in match["scope"].split("/"):
            key = hmac.digest(key, _as_sent(part), "sha256")
        summary = hashlib.sha256(_as_sent(_canonical(request, match["headers"]))).hexdigest()
        signed = _as_sent(f"AWS4-HMAC-SHA256\n{stamp}\n{match['scope']}\n{summary}")
        if hmac.compare_digest(hmac.digest(key, signed, "sha256").hex(), match["signature"]):
            with suppress(ValueError):
                if abs(datetime.fromisoformat(stamp).timestamp() - time.time()) <= _SKEW_SECONDS:
                    return
            raise Refusal(403, "RequestTimeTooSkewed", "The signature is too old; set the clock.")
    raise Refusal(
        403, "SignatureDoesNotMatch", "Sign with the proxy's token as the secret access key."
    )


def _canonical(request: web.BaseRequest, signed_headers: str) -> str:
    path, _, query = request.raw_path.partition("?")
    fields = (field.partition("=") for field in query.split("&") if field)
    pairs = sorted((_requote(name), _requote(value.replace("+", " "))) for name, _, value in fields)
    headers = [
        f"{name}:{','.join(' '.join(it.split()) for it in request.headers.getall(name, []))}\n"
        for name in signed_headers.split(";")
    ]
    payload = request.headers.get("X-Amz-Content-SHA256") or hashlib.sha256().hexdigest()
    parts = [request.method, _requote(path, safe="/"), "&".join(map("=".join, pairs))]
    return "\n".join([*parts, "".join(headers), signed_headers, payload])


def _requote(text: str, *, safe: str = "") -> str:
    return quote(unquote_to_bytes(_as_sent(text)), safe=safe)


def _as_sent(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
