"""How a host is reached: through which proxy, at which addresses, trusting whom."""

import os
import re
import socket
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from ._errors import TransientError

if TYPE_CHECKING:
    from ._curl import Options

CONNECT_SECONDS = 5.0
_ADDRESS_SECONDS = 30.0  # stores spread their load by changing addresses
_MAX_ROUTES = 1024
_ORIGIN = re.compile(r"[^:/]*:?/*[^/?#]*")
_PROXY_VARIABLES = [
    spell(f"{name}_proxy") for name in ("http", "https", "all", "no") for spell in (str, str.upper)
]


class Route(NamedTuple):
    origin: str
    options: "Options"
    addresses: bytes | None  # as in "host:443:10.0.0.1,10.0.0.2"
    roots: str | None
    variables: list[str | None]
    expires: float


class Router:
    def __init__(
        self,
        *,
        ca_bundle: str | None,
        verify: bool,
        client_cert: tuple[str, str | None] | None,
        proxies: Mapping[str, str] | None,
        all_proxy: bool,
    ) -> None:
        self._roots: list[str | None] = [*_trusted_roots(ca_bundle)] if verify else [None]
        self._client_cert, self._proxies, self._all_proxy = client_cert, proxies, all_proxy
        self._routes: dict[str, Route] = {}

    def route(self, url: str, name: str, *, is_recent_enough: bool = False) -> Route:
        """`is_recent_enough` spares the many requests of a batch a look at the variables."""
        origin = _ORIGIN.findall(url)[0]
        route = self._routes.get(origin)
        is_current = route and time.monotonic() < route.expires
        if route and is_current and (is_recent_enough or route.variables == _proxy_variables()):
            return route
        return self._plan(origin, route.roots if route else self._roots[0], name)

    def distrust(self, route: Route, name: str) -> bool:
        """Go on to the next set of roots. False if all have been tried."""
        following = (self._roots.index(route.roots) + 1) % len(self._roots)
        if self._routes.get(route.origin, route).roots == route.roots:
            self._plan(route.origin, self._roots[following], name)
        return following > 0

    def _plan(self, origin: str, roots: str | None, name: str) -> Route:
        from ._curl import options_for

        variables, proxy = _proxy_variables(), self._proxy_for(origin)
        options = options_for(
            proxy=proxy, roots=roots, client_cert=self._client_cert, connect_seconds=CONNECT_SECONDS
        )
        addresses = _look_up(proxy or origin, name)
        if len(self._routes) >= _MAX_ROUTES:
            self._routes.clear()
        expires = time.monotonic() + _ADDRESS_SECONDS
        route = self._routes[origin] = Route(origin, options, addresses, roots, variables, expires)
        return route

    def _proxy_for(self, origin: str) -> str | None:
        """From variables only: asking macOS for its proxies crashes a forked child."""
        if not self._proxies and not any(_proxy_variables()):
            return None
        import urllib.request

        scheme, _, host = origin.lower().partition("://")
        if self._proxies:
            proxy = self._proxies.get(scheme)
        elif urllib.request.proxy_bypass_environment(host):  # pyright: ignore[reportAttributeAccessIssue]
            return None
        else:
            proxies = urllib.request.getproxies_environment()
            proxy = proxies.get(scheme) or (proxies.get("all") if self._all_proxy else None)
        return proxy if not proxy or "://" in proxy else f"http://{proxy}"


def _proxy_variables() -> list[str | None]:
    return list(map(os.environ.get, _PROXY_VARIABLES))


def _trusted_roots(bundle: str | None) -> list[str]:
    """The places that Python trusts, to be tried in turn, since libcurl takes one at a time.

    A folder comes before the system's file, which each connection would parse whole.
    """
    if bundle:
        return [bundle]
    import ssl

    import certifi  # some Pythons come with no roots at all

    system = ssl.get_default_verify_paths()
    if os.environ.get("SSL_CERT_FILE"):
        places = [system.cafile, system.capath]
    else:
        places = [system.capath, system.cafile, certifi.where()]
    return [*dict.fromkeys(filter(None, places))] or [os.environ["SSL_CERT_FILE"]]


def _look_up(url: str, name: str) -> bytes | None:
    """By the system's resolver. libcurl's own knows nothing of a VPN's or a cluster's rules."""
    try:
        parts = urlsplit(url)
        host, port = parts.hostname, parts.port or {"http": 80, "https": 443}.get(parts.scheme)
        if not host or not port or ":" in host:
            return None
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise TransientError(f"{name}: the host's name was not found ({error.strerror})") from None
    except ValueError as error:
        raise OSError(f"{name}: {error}; check the URL and any proxy's") from None
    addresses = (f"[{at}]" if ":" in (at := str(entry[4][0])) else at for entry in found)
    return f"{host}:{port}:{','.join(dict.fromkeys(addresses))}".encode()
