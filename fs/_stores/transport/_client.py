"""Plain HTTP requests whose status, headers and body we can see.

Blocking sockets on our own threads cost far less CPU a byte than an event loop does.
"""

import os
import ssl
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

from ....cache._base import start_afresh_after_forks
from ....cache._counting import CacheStats
from ._errors import TransientError, library_errors

if TYPE_CHECKING:
    import urllib3  # only on first use, since a warm cache needs no client

CONNECT_SECONDS, SILENCE_SECONDS = 5.0, 15.0
_MAX_REDIRECTS, _MAX_KEPT_HOSTS = 10, 16
_REDIRECTS = {301, 302, 303, 307, 308}
_MAX_DRAINED_BYTES = 2**16
_HEADERS_FOR_ANY_HOST = {"range", "accept-encoding", "user-agent"}


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]  # case-insensitive
    url: str  # after redirects; may hold a signature
    read: Callable[[int], bytes]
    close: Callable[[], None]


@cache
def _trust(bundle: str | None) -> ssl.SSLContext:
    import certifi

    context = ssl.create_default_context(cafile=bundle)
    if not bundle and not os.environ.get("SSL_CERT_FILE"):
        context.load_verify_locations(certifi.where())  # some Pythons come with no roots at all
    return context


class Transport:
    def __init__(
        self, stats: CacheStats, *, ca_bundle: str | None = None, silence: float = SILENCE_SECONDS
    ) -> None:
        import urllib3

        self._stats, self._ca_bundle = stats, ca_bundle
        self._timeout = urllib3.Timeout(connect=CONNECT_SECONDS, read=silence)
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._pools: dict[tuple[str, str | None], urllib3.PoolManager] = {}  # by scheme and proxy
        self._proxy_for = lru_cache(1024)(_proxy_for)

    def request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        *,
        name: str,
        follow: bool = True,
        decode: bool = False,
    ) -> Reply:
        """One attempt. `name` stands for the URL in errors."""
        for _ in range(_MAX_REDIRECTS):
            reply = self._send(method, url, headers, name, decode)
            if not (follow and reply.status in _REDIRECTS and "Location" in reply.headers):
                return reply
            reply.close()
            url = urljoin(url, reply.headers["Location"])
            headers = headers_for(url, headers, meant_for=reply.url)
        raise OSError(f"{name} redirects more than {_MAX_REDIRECTS} times; check the URL")

    def _send(
        self, method: str, url: str, headers: Mapping[str, str], name: str, decode: bool
    ) -> Reply:
        self._stats.requests += 1
        with library_errors(name):
            response = self._pool(url).urlopen(
                method,
                url,
                headers={"Accept-Encoding": "identity", "User-Agent": "millpond", **headers},
                redirect=False,
                retries=False,
                timeout=self._timeout,
                preload_content=False,
                decode_content=False,
            )
        # Only where needed, since urllib3's decoding path copies even what is not encoded.
        response.decode_content = decode and "Content-Encoding" in response.headers
        read = partial(_read, response, name)
        return Reply(response.status, response.headers, url, read, partial(_finish, response))

    def _pool(self, url: str) -> "urllib3.PoolManager":
        import urllib3

        scheme, host = urlsplit(url)[:2]
        proxy = self._proxy_for(scheme, host)
        if not (pool := self._pools.get((scheme, proxy))):
            options: dict[str, Any] = {"maxsize": 1024, "num_pools": _MAX_KEPT_HOSTS}
            if scheme == "https":
                options["ssl_context"] = _trust(self._ca_bundle)
            if proxy:
                pool = urllib3.ProxyManager(proxy, proxy_headers=_proxy_login(proxy), **options)
            else:
                pool = urllib3.PoolManager(**options)
            pool = self._pools.setdefault((scheme, proxy), pool)
        return pool


def headers_for(url: str, headers: Mapping[str, str], *, meant_for: str) -> Mapping[str, str]:
    """Any of the user's headers may be a credential, so none follows a redirect to another host."""
    (scheme, host), (old_scheme, old_host) = urlsplit(url)[:2], urlsplit(meant_for)[:2]
    if host == old_host and scheme in (old_scheme, "https"):
        return headers
    return {name: text for name, text in headers.items() if name.lower() in _HEADERS_FOR_ANY_HOST}


def _proxy_for(scheme: str, host: str) -> str | None:
    """From variables only: asking macOS for its proxies crashes a forked child."""
    import urllib.request

    proxy = urllib.request.getproxies_environment().get(scheme)
    if not proxy or urllib.request.proxy_bypass_environment(host):  # pyright: ignore[reportAttributeAccessIssue]
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _proxy_login(proxy: str) -> dict[str, str]:
    import urllib3

    login = urllib3.util.parse_url(proxy).auth
    return urllib3.make_headers(proxy_basic_auth=unquote(login)) if login else {}


def _read(response: "urllib3.BaseHTTPResponse", name: str, count: int) -> bytes:
    import urllib3

    try:
        return response.read(count)
    except urllib3.exceptions.SSLError as error:  # past the handshake, this is a broken link
        raise TransientError(f"{name}: {error}") from None
    except Exception:
        with library_errors(name):
            raise


def _finish(response: "urllib3.BaseHTTPResponse") -> None:
    """Keep the connection if little is left on it."""
    left = response.length_remaining
    if left is not None and left <= _MAX_DRAINED_BYTES:
        response.drain_conn()
    else:
        response.close()
    response.release_conn()
