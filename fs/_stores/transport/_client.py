"""HTTP requests whose status, headers and body we can see: redirects, cookies and decoding."""

import io
import re
import string
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, urljoin, urlsplit

from ....cache._base import on_first_use, start_afresh_after_forks
from ....cache._counting import CacheStats
from ._errors import TransientError
from ._messages import UNTRUSTED, header_lines
from ._pace import SILENCE_SECONDS, Pace
from ._routes import Router

if TYPE_CHECKING:
    from http.cookiejar import CookieJar

    from ._lines import Exchange

_MAX_REDIRECTS = 10
_REDIRECTS = {301, 302, 303, 307, 308}
_HEADERS_FOR_ANY_HOST = {"range", "if-match", "accept-encoding", "user-agent"}
_NEEDS_TIDYING = re.compile(r"[^\w\-.~:/?@!$&'()*+,;=%]|%(?![0-9A-Fa-f]{2})|/\.\.?(/|$)", re.ASCII)


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]  # case-insensitive
    url: str  # after redirects; may hold a signature
    read: Callable[[int], bytes]
    close: Callable[[], None]


class Transport:
    """One store's way of making requests. Connections belong to the process.

    `ca_bundle` is a file or a folder. `proxies`, by scheme, replaces the variables; `all_proxy`
    says whether ALL_PROXY is one of those.
    """

    def __init__(
        self,
        stats: CacheStats,
        *,
        ca_bundle: str | None = None,
        verify: bool = True,
        client_cert: tuple[str, str | None] | None = None,
        proxies: Mapping[str, str] | None = None,
        all_proxy: bool = False,
        silence: float = SILENCE_SECONDS,
        midway_silence: float | None = None,
    ) -> None:
        self.stats, self.pace = stats, Pace(silence, midway_silence)
        self.router = Router(
            ca_bundle=ca_bundle,
            verify=verify,
            client_cert=client_cert,
            proxies=proxies,
            all_proxy=all_proxy,
        )
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._cookies: CookieJar | None = None  # it has a lock

    def request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        *,
        name: str,
        follow: bool = True,
        decode: bool = False,
        body: bytes | None = None,
    ) -> Reply:
        """One attempt. `name` stands for the URL in errors.

        Without `follow`, the URL and the headers go exactly as given, as a signature needs.
        A request with a `body` is never redirected.
        """
        if not follow or body is not None:
            return self._send(method, url, headers, name, decode, body)
        for _ in range(_MAX_REDIRECTS):
            url, sent = self.as_a_browser(url, headers, name)
            reply = self._send(method, url, sent, name, decode)
            if cookies := reply.headers.get("Set-Cookie"):
                from ._cookies import keep_cookies

                self._cookies = keep_cookies(self._cookies, url, cookies)
            if reply.status not in _REDIRECTS or "Location" not in reply.headers:
                return reply
            reply.close()
            location = quote(reply.headers["Location"], string.punctuation, encoding="latin-1")
            url = urljoin(url, location)
            headers = headers_for(url, headers, meant_for=reply.url)
        raise OSError(f"{name} redirects more than {_MAX_REDIRECTS} times; check the URL")

    def as_a_browser(
        self, url: str, headers: Mapping[str, str], name: str
    ) -> tuple[str, Mapping[str, str]]:
        """The URL with what was typed freely escaped, and the headers with its cookies."""
        if _NEEDS_TIDYING.search(url):
            from urllib3.util import parse_url

            try:
                url = parse_url(url).url
            except ValueError:
                raise OSError(f"{name} is not a valid URL; check its host and port") from None
        if self._cookies is not None:
            from ._cookies import with_cookies

            headers = with_cookies(self._cookies, url, headers)
        return url, headers

    @on_first_use
    def _exchange(self) -> "type[Exchange]":
        from ._lines import Exchange  # a warm cache needs no client

        return Exchange

    def _send(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        name: str,
        decode: bool,
        body: bytes | None = None,
    ) -> Reply:
        self.stats.requests += 1
        start, lines = self._exchange, header_lines(headers, name)
        while True:
            route = self.router.route(url, name)
            exchange = start(route, method, url, lines, self.pace, name, body)
            try:
                status, found = exchange.await_head()
                break
            except OSError:
                exchange.close()
                if exchange.code != UNTRUSTED or not self.router.distrust(route, name):
                    raise
        is_packed = decode and found.get("Content-Encoding", "identity") != "identity"
        read = _unpacking(exchange, found["Content-Encoding"], name) if is_packed else exchange.read
        return Reply(status, found, url, read, exchange.close)


def headers_for(url: str, headers: Mapping[str, str], *, meant_for: str) -> Mapping[str, str]:
    """Any of the user's headers may be a credential, so none follows a redirect to another host."""
    (scheme, host), (old_scheme, old_host) = urlsplit(url)[:2], urlsplit(meant_for)[:2]
    if host == old_host and scheme in (old_scheme, "https"):
        return headers
    return {name: text for name, text in headers.items() if name.lower() in _HEADERS_FOR_ANY_HOST}


class _Packed(io.RawIOBase):
    def __init__(self, exchange: "Exchange") -> None:
        self._exchange = exchange
        self.fault: OSError | None = None

    def readinto(self, buffer: Any, /) -> int:
        try:
            data = self._exchange.read(len(buffer))
        except OSError as error:
            self.fault = error  # urllib3 would wrap it
            raise
        buffer[: len(data)] = data
        return len(data)


def _unpacking(exchange: "Exchange", encoding: str, name: str) -> Callable[[int], bytes]:
    """By urllib3, which unpacks no more than is asked for. libcurl would unpack all it has."""
    import urllib3

    packed: Any = _Packed(exchange)
    response = urllib3.HTTPResponse(packed, {"Content-Encoding": encoding}, preload_content=False)

    def read(count: int) -> bytes:
        try:
            return response.read(count)
        except urllib3.exceptions.HTTPError:
            damage = TransientError(f"{name}: the reply is not valid {encoding!r}")
            raise packed.fault or damage from None

    return read
