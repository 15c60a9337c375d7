"""Cookies, which share links set on a redirect and want back at the next address."""

from collections.abc import Mapping
from email.message import Message
from http.cookiejar import CookieJar
from io import BytesIO
from typing import Any
from urllib.request import Request
from urllib.response import addinfourl


def keep_cookies(jar: CookieJar | None, url: str, set_cookie: str) -> CookieJar:
    jar, headers = CookieJar() if jar is None else jar, Message()
    for line in set_cookie.split("\n"):
        headers["Set-Cookie"] = line
    reply: Any = addinfourl(BytesIO(), headers, url)
    jar.extract_cookies(reply, Request(url))
    return jar


def with_cookies(jar: CookieJar, url: str, headers: Mapping[str, str]) -> Mapping[str, str]:
    jar.add_cookie_header(request := Request(url))
    if not (kept := request.get_header("Cookie")):
        return headers
    name = next((name for name in headers if name.lower() == "cookie"), "Cookie")
    return {**headers, name: f"{headers[name]}; {kept}" if name in headers else kept}
