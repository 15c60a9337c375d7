"""What the options of fsspec's HTTP client mean for a request, and for an object's identity."""

import base64
import os
from collections.abc import Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import unquote, urlsplit

from ....cache._base import digest, on_first_use
from .._backend import secret_digest
from ..transport import content_query

# With any other option, requests go through the aiohttp session that understands it.
_UNDERSTOOD = frozenset(
    """
    headers auth ssl proxy timeout trust_env encoded simple_links same_scheme size_policy block_size
    cache_type cache_options use_listings_cache listings_expiry_time max_paths asynchronous loop
    """.split()  # noqa: SIM905
)
# Whoever logs in may be served other bytes under the same URL.
_LOGIN_OPTIONS = ("auth", "cookies", "cookie_jar", "data", "json", "middlewares", "get_client")
_LOGIN_WORDS = ("auth", "cookie", "token", "key", "secret")


class Options:
    def __init__(self, options: Mapping[str, Any]) -> None:
        session = options.get("client_kwargs") or {}
        merged = [*session.items(), *options.items()]
        self.given = {name: it for name, it in merged if it is not None and name != "client_kwargs"}
        self.headers: dict[str, str] = {}
        for name, value in [*_pairs(session.get("headers")), *_pairs(options.get("headers"))]:
            self.headers = _without(self.headers, name) | {name: value}
        self._header_pairs = _pairs(session.get("headers")), _pairs(options.get("headers"))

    @on_first_use
    def need_session(self) -> bool:
        given = self.given
        has_netrc = "NETRC" in os.environ or os.path.exists(os.path.expanduser("~/.netrc"))
        return bool(
            given.keys() - _UNDERSTOOD
            or not isinstance(given.get("ssl", True), bool)
            or not hasattr(given.get("auth", ""), "encode")
            or (given.get("trust_env") and has_netrc)
            or any(len({name.lower() for name, _ in it}) < len(it) for it in self._header_pairs)
        )

    @property
    def transport_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {} if self.given.get("ssl", True) else {"verify": False}
        if proxy := self.given.get("proxy"):
            options["proxies"] = dict.fromkeys(("http", "https"), str(proxy))
        limit = self.given.get("timeout")
        if seconds := getattr(limit, "sock_read", None) or getattr(limit, "total", limit):
            options["silence"] = seconds
        return options

    def login_header(self, url: str) -> dict[str, str]:
        if auth := self.given.get("auth"):
            return {"Authorization": auth.encode()}
        if (parts := urlsplit(url)).username is None:
            return {}
        login = unquote(f"{parts.username}:{parts.password or ''}").encode()
        return {"Authorization": f"Basic {base64.b64encode(login).decode()}"}

    def selection(self, url: str) -> str | None:
        """A digest of all that may select content, beside the URL's host and path."""
        parts = urlsplit(url)
        selectors = [*self._plain_headers, *content_query(parts.query)]
        if parameters := self.given.get("params"):
            selectors.append(("params", str(parameters)))
        if user := parts.netloc.rpartition("@")[0]:
            selectors.append(("user", _user_digest(user)))
        selectors += self._logins
        return digest(selectors) if selectors else None

    @on_first_use
    def _plain_headers(self) -> list[tuple[str, str]]:
        """In the form in which version 1 of the cache folder names them."""
        session, own = self._header_pairs
        pairs = sorted((dict(session) | dict(own)).items())
        return [it for it in pairs if it[0].lower() != "user-agent" and not _is_login(it[0])]

    @on_first_use
    def _logins(self) -> list[tuple[str, str]]:
        found: list[object] = []
        for pairs in self._header_pairs:
            names = [name.lower() for name, _ in pairs]
            found += [it for it in pairs if _is_login(it[0]) or names.count(it[0].lower()) > 1]
        found += [
            (name, _describable(self.given[name])) for name in _LOGIN_OPTIONS if name in self.given
        ]
        return [("login", secret_digest(found))] if found else []


def _pairs(headers: Any) -> list[tuple[str, str]]:
    pairs = headers.items() if hasattr(headers, "items") else headers or ()
    return [(str(name), str(value)) for name, value in pairs]


def _without(headers: Mapping[str, str], name: str) -> dict[str, str]:
    return {other: value for other, value in headers.items() if other.lower() != name.lower()}


def _is_login(header: str) -> bool:
    return any(word in header.lower() for word in _LOGIN_WORDS)


def _describable(option: Any) -> object:
    """A module's own function is known by its name. Any other live object equals nothing."""
    name = getattr(option, "__qualname__", "<")
    is_named = type(option).__name__ == "function" and "<" not in name
    return f"{option.__module__}.{name}" if is_named else option


_user_digest = lru_cache(64)(secret_digest)
