"""HTTP and HTTPS, where little is promised: each reply's own validator says what it is."""

import re
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import quote, unquote, urlsplit

from cachetools import TTLCache

from ....cache._base import ForkSafeLock, on_first_use
from ....cache._blocks import RangeIgnoredError
from ....cache._counting import CacheStats
from .._backend import Body, Listing, Request, Target
from .._direct import DirectBackend
from .._info import ObjectInfo
from .._refusals import Refusal
from .._replies import http_date, is_packed, range_header, read_page, total_size
from ..transport import TransientError, public_url
from ._links import links_under
from ._options import Options

if TYPE_CHECKING:
    from ..transport import Reply, Transport

_REPORTED_HEADERS = ("ETag", "Last-Modified", "Content-MD5", "Digest")
_SETTLED_SECONDS = 2
_NO_RANGES = (400, 416, 501)
_URL = re.compile(r"([^:/]*://)(?:[^/?#]*@)?([^/?#]*)([^#]*)", re.DOTALL)
_LONE_PERCENT = re.compile("%(?![0-9A-Fa-f]{2})")

# Tries for a server that has the version which was opened, among those behind one name.
_FEW_TRIES, _MANY_TRIES = 4, 32
# What a URL has shown of its manners: that HEAD cannot be trusted, or that no validator can.
_ASK_BY_GET, _UNSTEADY = 1, 2


class HttpBackend(DirectBackend):
    def __init__(self, spec: Target, stats: CacheStats) -> None:
        super().__init__(spec, stats)
        self._given = Options(self.options)
        self._doubts: TTLCache[str, int] = TTLCache(4096, 3600)  # by URL
        self._doubting = ForkSafeLock()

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
        url, selection = public_url(path), self._given.selection(path)
        url = url + "." if url.endswith("/") else url  # "a/" and "a" may be different pages
        return f"{url}/?{selection}" if selection else url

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

    # Requests.

    def get_request(
        self, path: str, entry: ObjectInfo | None, start: int, stop: int | None
    ) -> Request | None:
        # No If-Match: some servers answer it with the whole file, and the reply's own validator
        # proves just as much.
        if self._given.need_session or self._doubt(path) == _UNSTEADY:
            return None
        return self._request("GET", path, range_header(entry, start, stop))

    def _request(self, method: str, path: str, headers: Mapping[str, str]) -> Request:
        given, url, name = self._given, path, self.describe(path)
        if not given.need_session:
            if not (parts := _URL.match(path)):
                raise OSError(f"{name} is no URL; start it with https://")
            rest = parts[3] if given.given.get("encoded") else _escaped(parts[3])
            url = parts[1] + parts[2] + rest
            headers = {**given.headers, **given.login_header(path), **headers}
        return Request(method, url, headers, self._transport, name, decode=True)

    @on_first_use
    def _transport(self) -> "Transport":
        if self._given.need_session:
            from ._session import SessionTransport

            return cast("Transport", SessionTransport(self))
        from ..transport import Transport

        return Transport(self.stats, **self._given.transport_options)

    def secrets_in(self, request: Request) -> list[str]:
        headers = {**self._given.headers, **request.headers}
        return super().secrets_in(request._replace(headers=headers))

    def may_be_secret(self, field: str) -> bool:
        return field.lower() not in ("accept", "accept-encoding", "range", "user-agent")

    def _doubt(self, path: str, at_least: int = 0) -> int:
        with self._doubting:
            if at_least > (doubt := self._doubts.get(path, 0)):
                self._doubts[path] = doubt = at_least
            return doubt

    # Questions.

    def stat(self, path: str) -> ObjectInfo:
        doubt = self._doubt(path)
        answer = None if doubt else self._head(path)
        if not answer:
            answer = self.ask(path, lambda: self._request("GET", path, {"Range": "bytes=0-0"}))
        if isinstance(answer, Refusal) and answer.status in _NO_RANGES:  # or it is empty
            answer = self.ask(path, lambda: self._request("GET", path, {}))
        if isinstance(answer, Refusal):
            raise self.error_for(path, answer)
        answer.close()
        entry = _entry_in(answer.status, answer.headers)
        # With neither version nor size, it is downloaded whole in one request.
        return ObjectInfo(None, entry.fields | {"size": None}) if doubt == _UNSTEADY else entry

    def _head(self, path: str) -> "Reply | None":
        """None if it takes a GET: a URL may be signed or routed for that alone."""
        try:
            answer = self.ask(path, lambda: self._request("HEAD", path, {}))
            if isinstance(answer, Refusal) and answer.is_passing and answer.status != 501:
                raise self.error_for(path, answer)
        except TransientError:
            self._doubt(path, _ASK_BY_GET)  # for the next attempt
            raise
        if isinstance(answer, Refusal):
            return None
        if total_size(answer.status, answer.headers):
            return answer
        answer.close()
        return None

    def info_from(self, path: str, status: int, headers: Mapping[str, str]) -> ObjectInfo | None:
        entry = _entry_in(status, headers)
        return entry if entry.version and entry.size is not None else None

    def ls(self, path: str) -> Listing:
        reply, page = self.require(path, lambda: self._request("GET", path, {})), ""
        if reply.headers.get("Content-Type", "text/html").partition(";")[0] == "text/html":
            page = read_page(reply, self.describe(path)).decode(errors="ignore")
        else:
            reply.close()
        links = links_under(path, page, bare_urls=self.options.get("simple_links", True))
        if not links and path.endswith("/"):
            return self.ls(path.rstrip("/"))
        return {
            link: ObjectInfo.of({"type": "directory" if link[-1] == "/" else "file"}, None)
            for link in sorted(links)
        }

    # Bytes.

    def is_same(self, path: str, entry: ObjectInfo, headers: Mapping[str, str]) -> bool | None:
        name = "ETag" if "ETag" in entry.fields else "Last-Modified"
        found = headers.get(name) if entry.version else None
        return found == entry.fields[name] if found else None

    def body_from(
        self, path: str, entry: ObjectInfo, start: int, stop: int | None, reply: "Reply"
    ) -> Body:
        if reply.status == 206 and is_packed(reply.headers):
            reply.close()  # part of a packed stream cannot be unpacked
            raise RangeIgnoredError(self.describe(path))
        return super().body_from(path, entry, start, stop, reply)

    def open(self, path: str, entry: ObjectInfo, start: int, stop: int | None) -> Body:
        """Servers behind one name may each have their own validator for one file.

        Nothing proves that their bytes are equal, so we ask until the right one answers.
        """
        headers, others, tries = range_header(entry, start, stop), set[object](), 0
        while True:
            answer = self.ask(path, partial(self._request, "GET", path, headers))
            if isinstance(answer, Refusal) and answer.status in _NO_RANGES and "Range" in headers:
                raise RangeIgnoredError(self.describe(path))  # the whole will show if it shrank
            reply = self.reply_of_version(path, answer)
            found, tries = _entry_in(reply.status, reply.headers), tries + 1
            if self.is_same(path, entry, reply.headers) is not False and (
                None in (found.size, entry.size) or found.size == entry.size
            ):
                break
            others.add((found.version, found.size))
            if tries >= _tries_worth_making(entry, found, len(others)):
                self._doubt(path, _UNSTEADY if len(others) > 1 else _ASK_BY_GET)
                break
            reply.close()
            headers = headers | {"Connection": "close"}  # a balancer may tie it to one server
        return self.body_from(path, entry, start, stop, reply)


def _tries_worth_making(entry: ObjectInfo, found: ObjectInfo, others: int) -> int:
    if found.size != entry.size:
        return 2  # to tell a new version from a page that is never the same twice
    modified = entry.fields.get("Last-Modified")
    is_likely = others > 1 or (modified and modified == found.fields.get("Last-Modified"))
    return _MANY_TRIES if is_likely else _FEW_TRIES


def _escaped(text: str) -> str:
    return quote(_LONE_PERCENT.sub("%25", text), safe="%/?:@!$&'()*+,;=", errors="surrogateescape")


def _entry_in(status: int, headers: Mapping[str, str]) -> ObjectInfo:
    info: dict[str, Any] = {name: headers[name] for name in _REPORTED_HEADERS if name in headers}
    if "Content-Type" in headers:
        info["mimetype"] = headers["Content-Type"].partition(";")[0]
    if not is_packed(headers):
        info["size"] = total_size(status, headers)
    return ObjectInfo.of(info, _version(headers))


def _version(headers: Mapping[str, str]) -> str | None:
    if etag := headers.get("ETag"):
        return etag
    modified, now = (http_date(headers.get(name)) for name in ("Last-Modified", "Date"))
    if not (modified and now):
        return None
    # The stamp counts whole seconds, so a file written just now could change again under it.
    is_settled = abs(now.timestamp() - modified.timestamp()) >= _SETTLED_SECONDS
    return headers["Last-Modified"] if is_settled else None
