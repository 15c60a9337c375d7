"""HTTP and HTTPS. fsspec's client hides statuses and headers, so it is used for listings only."""

import base64
import re
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote, urlsplit

from ...cache._base import digest, on_first_use
from ...cache._blocks import RangeIgnoredError
from ._backend import Backend, Body
from ._info import ObjectInfo
from ._replies import body_of, range_header, refusal, total_size
from .transport import content_query, library_errors, public_url

if TYPE_CHECKING:
    from .transport import Reply, Transport

# With any other option, requests go through the aiohttp session that understands it.
_PLAIN_OPTIONS = {"headers", "block_size", "cache_type", "cache_options", "simple_links"}
_PLAIN_OPTIONS |= {"same_scheme", "use_listings_cache", "listings_expiry_time", "asynchronous"}
_NOT_CONTENT = re.compile("(?i)auth|cookie|token|key|secret|user-agent")
_REPORTED_HEADERS = ("ETag", "Last-Modified", "Content-MD5", "Digest")
_SETTLED_SECONDS = 2


class HttpBackend(Backend):
    @property
    def root_marker(self) -> str:
        return ""

    def strip(self, url: str) -> str:
        return url

    def url(self, path: str) -> str:
        return path

    def describe(self, path: str) -> str:
        return public_url(path)

    def join(self, folder: str, name: str) -> str:
        base, mark, query = folder.partition("?")
        return f"{base.rstrip('/')}/{quote(name)}{mark}{query}"

    def split(self, path: str) -> tuple[str, str]:
        base, mark, query = path.partition("?")
        folder, _, name = base.rstrip("/").rpartition("/")
        return (folder + mark + query, unquote(name)) if "://" in folder else ("", base)

    def name_within(self, folder: str, path: str) -> str | None:
        name = super().name_within(folder, path)
        return unquote(name) if name and "?" not in name else None  # such as links that sort a page

    def is_pattern(self, path: str) -> bool:
        return bool(re.search(r"[*\[]", urlsplit(path).path))

    def subject(self, path: str) -> str:
        headers = {**self.options.get("client_kwargs", {}).get("headers", {}), **self._headers}
        selectors = [pair for pair in sorted(headers.items()) if not _NOT_CONTENT.search(pair[0])]
        selectors += content_query(urlsplit(path).query)
        if parameters := self.options.get("params"):
            selectors.append(("params", str(parameters)))
        url = public_url(path)
        url = url + "." if url.endswith("/") else url  # "a/" and "a" may be different pages
        return f"{url}/?{digest(selectors)}" if selectors else url

    def subjects_showing(self, path: str) -> list[str]:
        base, mark, query = path.partition("?")
        base, start = base.rstrip("/"), base.find("://") + len("://")
        folders = [base[:at] for at, letter in enumerate(base) if letter == "/" and at > start]
        spellings = [name + slash for name in [*folders, base] for slash in ("", "/")]
        return [self.subject(name + rest) for name in spellings for rest in {"", mark + query}]

    def prefixes_below(self, path: str) -> list[str]:
        return [f"{public_url(path).rstrip('/')}/"] if path else ["http:/", "https:/"]

    def may_be_index(self, path: str, entry: ObjectInfo) -> bool:
        is_page = entry.fields.get("mimetype") == "text/html"
        return is_page and not public_url(path).lower().endswith((".html", ".htm"))

    def is_public(self, name: str) -> bool:
        return name == public_url(name)

    def stat(self, path: str) -> ObjectInfo:
        reply = self._request("HEAD", path, {})
        # A URL may be signed for GET alone, and a server may lack HEAD or give it a length of 0.
        seems_empty = reply.status == 200 and total_size(200, reply.headers) == 0
        if seems_empty or reply.status in (400, 403, 405, 501):
            reply.close()
            reply = self._request("GET", path, {"Range": "bytes=0-0"})
            if reply.status == 416:  # it is empty indeed
                reply.close()
                reply = self._request("GET", path, {})
        headers = reply.headers
        if reply.status not in (200, 206):
            raise refusal(reply, self.describe(path))
        reply.close()
        info: dict[str, Any] = {
            name: headers[name] for name in _REPORTED_HEADERS if name in headers
        }
        if "Content-Type" in headers:
            info["mimetype"] = headers["Content-Type"].partition(";")[0]
        if not _is_packed(headers):
            info["size"] = total_size(reply.status, headers)
        return ObjectInfo.of(info, _version(headers))

    def open(self, path: str, entry: ObjectInfo, start: int, stop: int | None) -> Body:
        # No If-Match: some servers answer it with the whole file, and the reply's own validator
        # proves just as much.
        reply = self._request("GET", path, range_header(entry, start, stop))
        name = "ETag" if "ETag" in entry.fields else "Last-Modified"
        found = reply.headers.get(name) if entry.version else None
        same = found == entry.fields[name] if found else None
        if reply.status == 206 and _is_packed(reply.headers):
            reply.close()  # part of a packed stream cannot be unpacked
            raise RangeIgnoredError(self.describe(path))
        return body_of(reply, self.describe(path), entry, start, stop, same=same)

    @on_first_use
    def _headers(self) -> Mapping[str, str]:
        return dict(self.options.get("headers") or {})

    @on_first_use
    def _transport(self) -> "Transport":
        from .transport import Transport

        return Transport(self.stats)

    def _request(self, method: str, path: str, headers: Mapping[str, str]) -> "Reply":
        headers, name = {**self._headers, **headers}, self.describe(path)
        if self.options.keys() - _PLAIN_OPTIONS:
            return self._request_in_session(method, path, headers)
        parts = urlsplit(path)
        if parts.username is not None:
            login = unquote(f"{parts.username}:{parts.password or ''}").encode()
            headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
            path = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        return self._transport.request(method, path, headers, name=name, decode=True)

    def _request_in_session(self, method: str, path: str, headers: Mapping[str, str]) -> "Reply":
        import aiohttp
        from fsspec.asyn import sync

        from .transport import CONNECT_SECONDS, SILENCE_SECONDS, Reply

        target: Any = self.target
        options = {**target.kwargs, "headers": {"Accept-Encoding": "identity", **headers}}
        if "timeout" not in target.client_kwargs:
            limits = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS)
            options.setdefault("timeout", limits)

        async def send() -> aiohttp.ClientResponse:
            session = await target.set_session()
            return await session.request(method, target.encode_url(path), **options)

        def read(count: int) -> Any:
            with library_errors(self.describe(path)):
                return sync(target.loop, response.content.read, count)

        with self.calling(path):
            response: Any = sync(target.loop, send)
        close = lambda: target.loop.call_soon_threadsafe(response.release)  # noqa: E731
        return Reply(response.status, response.headers, str(response.url), read, close)


def _is_packed(headers: Mapping[str, str]) -> bool:
    return headers.get("Content-Encoding", "") not in ("identity", "")


def _version(headers: Mapping[str, str]) -> str | None:
    if etag := headers.get("ETag"):
        return etag
    try:
        modified, now = (parsedate_to_datetime(headers[name]) for name in ("Last-Modified", "Date"))
        age = (now - modified).total_seconds()
    except (KeyError, TypeError, ValueError):
        return None
    # The stamp counts whole seconds, so a file written just now could change again under it.
    return headers["Last-Modified"] if abs(age) >= _SETTLED_SECONDS else None
