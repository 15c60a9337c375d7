"""Replies that say no. A store's own words may name an account, so they go only to the log."""

import logging
from xml.sax.saxutils import escape

from aiohttp import web

from ....cache._records import OfflineError
from ..._stores.transport import ObjectChangedError, redact

log = logging.getLogger("millpond.proxy")

_HUB_CODES = {"NoSuchKey": "EntryNotFound", "NoSuchBucket": "RepoNotFound"}


class Refusal(Exception):
    """`code` is S3's name for the cause. `message` is ours, and never quotes the request."""

    def __init__(
        self, status: int, code: str, message: str, headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.message, self.headers = status, code, message, headers or {}

    def for_s3(self) -> web.Response:
        text = f"<Error><Code>{self.code}</Code><Message>{escape(self.message)}</Message></Error>"
        return web.Response(
            status=self.status, headers=self.headers, text=text, content_type="application/xml"
        )

    def for_hub(self) -> web.Response:
        code = _HUB_CODES.get(self.code, self.code)
        headers = self.headers | {"X-Error-Code": code, "X-Error-Message": self.message}
        return web.json_response({"error": self.message}, status=self.status, headers=headers)


def no_such_file(headers: dict[str, str] | None = None) -> Refusal:
    return Refusal(404, "NoSuchKey", "No such file; check its name.", headers)


def not_served() -> Refusal:
    return Refusal(
        403, "AccessDenied", "This proxy serves only the prefixes that it was started with."
    )


def bad_request(message: str) -> Refusal:
    return Refusal(400, "InvalidArgument", message)


def refusal_for(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return no_such_file()
    note_failure(error)
    advice = "the proxy's log has the cause."
    if isinstance(error, PermissionError):
        return Refusal(403, "AccessDenied", f"The store refused the proxy; {advice}")
    if isinstance(error, OfflineError):
        return Refusal(503, "ServiceUnavailable", "The proxy is offline, and has not cached this.")
    if isinstance(error, ConnectionError | ObjectChangedError):
        return Refusal(503, "ServiceUnavailable", f"The store is failing; {advice}")
    if isinstance(error, OSError):
        return Refusal(502, "InternalError", f"The store could not be read; {advice}")
    return Refusal(500, "InternalError", f"The proxy failed; {advice}")


def note_failure(error: Exception) -> None:
    if isinstance(error, OSError):
        log.warning("%s", error)
    else:
        log.error("internal error: %s", redact(repr(error)), exc_info=error)
