"""One request, from the guards to the last byte. All that may block runs in a thread."""

import asyncio
import json
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import TypeVar
from urllib.parse import parse_qs, unquote_to_bytes

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest

from ....cache._base import Workers
from ....cache._settings import CacheConfig
from ....cache.metrics import CacheCollector
from ..._stores.transport import ObjectChangedError
from ._downloads import Download, Reply
from ._guard import Guard
from ._hub import HubApi
from ._refusals import Refusal, bad_request, not_served, note_failure, refusal_for
from ._s3 import S3Api
from ._sending import Transfer, Transfers

MAX_REQUESTS = 1024  # under way at once; each may have a thread
_MAX_FORM_BYTES, _FORM_SECONDS = 2**18, 30
_COMMON_HEADERS = {
    "Server": "millpond",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",  # so that no web page can embed a file
}

Result = TypeVar("Result")


class Handler:
    def __init__(self, guard: Guard, s3: S3Api, hub: HubApi | None, config: CacheConfig) -> None:
        self._guard, self._s3, self._hub = guard, s3, hub
        self._workers, self._transfers = Workers(MAX_REQUESTS + 1), Transfers()
        self._under_way = 0
        self._registry = registry = CollectorRegistry()
        registry.register(CacheCollector(config=config))
        counter = partial(Counter, namespace="millpond_proxy", registry=registry)
        self._replies = counter("replies", "Replies, by HTTP status.", ["status"])
        self._sent = counter("sent_bytes", "Bytes of objects sent to clients.")
        self._broken = counter("broken_replies", "Replies cut off because the store failed.")
        Gauge(
            "millpond_proxy_requests_under_way", "Requests not yet answered.", registry=registry
        ).set_function(lambda: self._under_way)

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        path = request.rel_url.raw_path
        with ExitStack() as stack:
            try:
                reply = await self._answer(request, path, stack)
            except Exception as error:
                refusal = refusal_for(error)
                reply = refusal.for_hub() if _is_hub(path) else refusal.for_s3()
            if isinstance(reply, web.Response):
                with suppress(ConnectionError):
                    await self._begin(request, reply)
                    await reply.write_eof()
                return reply
            return await self._send(request, *reply)

    async def _answer(
        self, request: web.BaseRequest, path: str, stack: ExitStack
    ) -> web.Response | tuple[Transfer, bytes]:
        self._guard.check_host(request)
        is_listing = "list-type" in request.query or "prefix" in request.query  # of such a bucket
        if path in ("/health", "/healthz") and not is_listing:
            return web.Response(text="ok\n")
        self._guard.check_token(request)
        is_form = request.method == "POST" and _is_hub(path) and "/paths-info/" in path
        if request.method not in ("GET", "HEAD") and not is_form:
            raise Refusal(
                405, "MethodNotAllowed", "The proxy is read-only.", {"Allow": "GET, HEAD"}
            )
        if path == "/metrics" and not is_listing:
            text = await self._in_thread(partial(generate_latest, self._registry))
            return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4"})
        if self._under_way >= MAX_REQUESTS:
            raise Refusal(503, "SlowDown", "The proxy is busy; try again.", {"Retry-After": "1"})
        self._under_way += 1
        stack.callback(self._note_answered)
        paths = await _posted_paths(request) if is_form else []
        return await self._in_thread(partial(self._prepare, request, path, paths, stack))

    def _note_answered(self) -> None:
        self._under_way -= 1

    def _prepare(
        self, request: web.BaseRequest, path: str, paths: list[str], stack: ExitStack
    ) -> web.Response | tuple[Transfer, bytes]:
        def attempt() -> web.Response | tuple[Transfer, bytes]:
            if not isinstance(reply := self._route(request, path, paths), Download):
                return reply
            transfer = stack.enter_context(Transfer(reply, self._transfers))
            return transfer, transfer.read_head()

        with suppress(ObjectChangedError):  # nothing is sent yet, so the new version will do
            return attempt()
        return attempt()

    def _route(self, request: web.BaseRequest, path: str, paths: list[str]) -> Reply:
        try:
            place = unquote_to_bytes(path).decode().removeprefix("/")
        except UnicodeError:
            raise bad_request("The path is not UTF-8; encode it so.") from None
        if not _is_hub(path):
            return self._s3.answer(request, place)
        if not self._hub:
            raise not_served()
        return self._hub.answer(request, path.removeprefix("/hf/"), paths)

    async def _begin(self, request: web.BaseRequest, response: web.StreamResponse) -> None:
        self._replies.labels(response.status).inc()
        response.headers.update(_COMMON_HEADERS)
        await response.prepare(request)

    async def _send(
        self, request: web.BaseRequest, transfer: Transfer, head: bytes
    ) -> web.StreamResponse:
        status, headers = transfer.download.status, transfer.download.headers
        response, transport = web.StreamResponse(status=status, headers=headers), request.transport
        if not transport:
            return response
        try:
            transport.set_write_buffer_limits(0)  # so that draining leaves nothing to overtake
            with suppress(ConnectionError):
                await self._begin(request, response)
                await response.write(head)
                await request.writer.drain()
            if not (transfer.is_done or transport.is_closing()):
                await self._send_rest(transfer, transport.get_extra_info("socket").dup())
        except Exception as error:
            note_failure(error)
            self._broken.inc()
        finally:
            self._sent.inc(transfer.sent_bytes)
            if not transfer.is_done:  # short of its Content-Length, it cannot pass for whole
                transport.abort()
        return response

    async def _send_rest(self, transfer: Transfer, client: socket.socket) -> None:
        """The thread closes its own copy of the socket, so the number is never reused under it."""

        def send() -> None:
            with client:
                client.setblocking(False)
                transfer.send_rest(client)

        await self._in_thread(send)

    async def _in_thread(self, call: Callable[[], Result]) -> Result:
        loop, is_done = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            with suppress(RuntimeError):  # the proxy has stopped
                loop.call_soon_threadsafe(is_done.set)

        task = self._workers.submit(call)
        task.add_done_callback(wake)
        await is_done.wait()
        return task.result()


def _is_hub(path: str) -> bool:
    return path.startswith("/hf/")


async def _posted_paths(request: web.BaseRequest) -> list[str]:
    """huggingface_hub posts a form, and other clients JSON."""
    try:
        async with asyncio.timeout(_FORM_SECONDS):
            text = await request.clone(client_max_size=_MAX_FORM_BYTES).text()
        is_json = request.content_type == "application/json"
        paths = (json.loads(text) if is_json else parse_qs(text))["paths"]
        return [path.strip("/") for path in ([paths] if isinstance(paths, str) else paths)]
    except Exception:  # too long, too slow, cut off or malformed
        raise bad_request("Post a list of paths, of at most 256 KiB.") from None
