"""A reply that is no success, read for the store's own account of the cause."""

import html
import json
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, NamedTuple

from .transport import TransientError, redact, status_error

if TYPE_CHECKING:
    from .transport import Reply

_MAX_BODY_BYTES, _MAX_CAUSE_LETTERS = 2**14, 400
_MIN_SECRET_LETTERS = 6

# Stores give these codes with a 400 or a 403, whose plain meaning would mislead.
_PASSING_CODES = re.compile(
    "SlowDown|RequestTimeout|Throttl.*|RequestThrottled.*|TooManyRequests.*|RequestLimitExceeded"
    "|BandwidthLimitExceeded|ServerBusy|OperationTimedOut|(userR|r)ateLimitExceeded"
)
_CREDENTIAL_CODES = re.compile(
    "ExpiredToken|InvalidToken|TokenRefreshRequired|InvalidAccessKeyId|InvalidAuthenticationInfo"
)
_ADVICE = {
    "InvalidObjectState": "restore it from the archive first",
    "BlobArchived": "rehydrate it from the archive first",
    "RequestTimeTooSkewed": "set this machine's clock",
}


class Refusal(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: str
    code: str  # such as "ExpiredToken"
    message: str  # free of credentials

    @classmethod
    def of(cls, reply: "Reply", *, secrets: Iterable[str] = ()) -> "Refusal":
        """Closes the reply. `secrets` were sent with the request, and a server may quote them."""
        data = b""
        with suppress(OSError):  # the status says enough
            while len(data) < _MAX_BODY_BYTES and (part := reply.read(_MAX_BODY_BYTES)):
                data += part
        reply.close()
        body = data.decode(errors="replace")
        code, message = _cause_in(body, reply.headers)
        code = code if re.fullmatch(r"[\w.]{1,64}", code) else ""
        for secret in secrets:
            if len(secret) >= _MIN_SECRET_LETTERS:
                code, message = "" if secret in code else code, message.replace(secret, "...")
        message = "".join(filter(str.isprintable, " ".join(redact(message).split())))
        return cls(reply.status, reply.headers, body, code, message[:_MAX_CAUSE_LETTERS])

    @property
    def cause(self) -> str:
        return ": ".join(dict.fromkeys(filter(None, (self.code, self.message.rstrip(".")))))

    @property
    def is_passing(self) -> bool:
        return isinstance(self.error(""), TransientError)

    @property
    def is_denial(self) -> bool:
        return isinstance(self.error(""), PermissionError)

    def error(self, url: str) -> OSError:
        kind = None
        if _PASSING_CODES.fullmatch(self.code):
            kind = TransientError
        elif _CREDENTIAL_CODES.fullmatch(self.code):
            kind = PermissionError
        error = status_error(url, self.status, self.cause, kind=kind, advice=_ADVICE.get(self.code))
        if isinstance(error, TransientError):
            error.wait_seconds = _asked_wait(self.status, self.headers)
        return error


def _cause_in(body: str, headers: Mapping[str, str]) -> tuple[str, str]:
    """S3 and Azure answer in XML, Google in JSON, and the Hub in headers."""
    code = headers.get("X-Error-Code") or headers.get("x-ms-error-code") or ""
    message = headers.get("X-Error-Message") or ""
    if "<Error" in body:
        return code or xml_field(body, "Code"), message or xml_field(body, "Message")
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        is_text = headers.get("Content-Type", "text/plain").startswith("text/plain")
        return code, message or (body if is_text and "<" not in body else "")
    match document:
        case {"error": {"message": str(text), "errors": [{"reason": str(reason)}, *_]}}:
            return reason, text
        case {"error": {"message": str(text)} | str(text)} | {"message": str(text)}:
            return code, message or text
    return code, message


def xml_field(body: str, name: str) -> str:
    """By search, since the document may have been cut short."""
    found = re.search(f"<{name}>([^<]*)", body)
    return html.unescape(found[1]) if found else ""


def _asked_wait(status: int, headers: Mapping[str, str]) -> float:
    asked = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d{1,9}(\.\d+)?", asked):
        return float(asked)
    with suppress(ValueError, OverflowError):
        date = headers.get("Date")
        now = parsedate_to_datetime(date).timestamp() if date else time.time()
        return max(0, parsedate_to_datetime(asked).timestamp() - now)
    # The Hub sends its quotas with every reply, as `"resolvers";r=0;t=SECONDS`.
    spent = re.findall(r"\br=0\s*;\s*t=(\d{1,9})", headers.get("RateLimit", ""))
    return max(map(float, spent), default=0) if status == 429 else 0
