"""Requests through the aiohttp session of fsspec's client, for options that only it understands."""

from collections.abc import Mapping
from typing import Any

import aiohttp
from fsspec.asyn import sync

from .._backend import Backend
from ..transport import CONNECT_SECONDS, SILENCE_SECONDS, Reply, library_errors


class SessionTransport:
    """Stands in for a `Transport`. The session adds the user's own headers."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def request(
        self, method: str, url: str, headers: Mapping[str, str], *, name: str, **_: bool
    ) -> Reply:
        target: Any = self._backend.target
        # Not sent: aiohttp would follow a redirect on the connection that the server is closing.
        headers = dict(headers)
        is_last = headers.pop("Connection", None) == "close"
        given = target.kwargs.get("headers") or {}
        sent = [*(given.items() if hasattr(given, "items") else given), *headers.items()]
        if not any(field.lower() == "accept-encoding" for field, _ in sent):
            sent.append(("Accept-Encoding", "identity"))
        options = {**target.kwargs, "headers": sent}
        if "timeout" not in target.client_kwargs:
            limits = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS)
            options.setdefault("timeout", limits)

        async def send() -> aiohttp.ClientResponse:
            session = await target.set_session()
            return await session.request(method, target.encode_url(url), **options)

        def read(count: int) -> Any:
            with library_errors(name):
                return sync(target.loop, response.content.read, count)

        with self._backend.calling(url):
            response: Any = sync(target.loop, send)
        finish = response.close if is_last else response.release
        close = lambda: target.loop.call_soon_threadsafe(finish)  # noqa: E731
        return Reply(response.status, response.headers, str(response.url), read, close)
