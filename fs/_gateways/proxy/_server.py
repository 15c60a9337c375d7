"""Starts the proxy, and stops it on a signal."""

import asyncio
import logging
import os
import resource
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from aiohttp import web

from ....cache._settings import CacheConfig
from ..._objects import locate
from .._tree import Tree
from ._guard import Guard, is_loopback
from ._handler import MAX_REQUESTS, Handler
from ._hub import HubApi, HubPrefix
from ._refusals import log
from ._s3 import S3Api
from ._sending import STALL_SECONDS
from ._shares import shares_of

_MAX_CONNECTIONS = 8 * MAX_REQUESTS
_IDLE_SECONDS = 75
_GRACE_SECONDS = 5  # for replies under way at a stop
_WANTED_FILES = 2**16


def serve(
    prefixes: Sequence[str],
    *,
    config: CacheConfig,
    host: str,
    port: int,
    token: str | None,
    on_ready: Callable[[str], None],
) -> None:
    """Until SIGINT or SIGTERM. `on_ready` is given the base URL."""
    family, address = _resolve(host, port)
    on_loopback = is_loopback(address[0])
    if not (on_loopback or token):
        raise ValueError(
            f"other hosts can reach {host}, so it needs a token; "
            "put a long random one in a file, and pass --token-file"
        )
    _allow_many_files()
    trees = [Tree(*locate(prefix, config, None)) for prefix in prefixes]
    for tree in trees:
        if "*" in tree.url:
            raise ValueError(f"{tree.url} is a pattern; name a bucket, a folder or a file")
    on_hub = [tree for tree in trees if tree.url.startswith("hf://")]
    hub = HubApi(on_hub[0].catalog, [HubPrefix.of(it.root) for it in on_hub]) if on_hub else None
    shares = shares_of([tree for tree in trees if tree not in on_hub])
    guard = Guard(host=host, on_loopback=on_loopback, token=token)
    handler = Handler(guard, S3Api(shares), hub, config)

    with _listen(family, address) as listener:
        name = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address[0], host.strip("[]"))
        base = f"http://{f'[{name}]' if ':' in name else name}:{listener.getsockname()[1]}"

        def announce() -> None:
            on_ready(base)
            for share in shares:
                log.info("serving %s at %s/%s", share.tree.url, base, share.place)
            for tree in on_hub:
                log.info("serving %s to HF_ENDPOINT=%s/hf", tree.url, base)

        asyncio.run(_run(handler, listener, announce))


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise ValueError(f"{host!r} is no address; give --host one such as 127.0.0.1") from None
    family, _, _, _, address = min(found, key=lambda it: it[0] != socket.AF_INET)
    return family, address


def _listen(family: socket.AddressFamily, address: Any) -> socket.socket:
    is_dual = address[0] == "::" and socket.has_dualstack_ipv6()
    try:
        listener = socket.create_server(address, family=family, dualstack_ipv6=is_dual)
    except OSError as error:
        raise OSError(
            f"cannot listen on port {address[1]} of {address[0]}: {os.strerror(error.errno or 0)}; "
            "choose another with --port or --host"
        ) from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # for a client that stalls a listing or a short reply
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALL_SECONDS * 1000)
    return listener


def _allow_many_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_FILES)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


class _Server(web.Server):
    """Turns away connections past the limit."""

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        if len(self.connections) > _MAX_CONNECTIONS:
            transport.abort()


async def _run(handler: Handler, listener: socket.socket, announce: Callable[[], None]) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    # aiohttp would log a malformed request whole, with any token in it.
    silent = logging.Logger("silent", logging.CRITICAL + 1)
    server = _Server(handler, access_log=None, logger=silent, keepalive_timeout=_IDLE_SECONDS)
    # It waits this long twice before it cancels a reply.
    runner = web.ServerRunner(server, shutdown_timeout=_GRACE_SECONDS / 2)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=MAX_REQUESTS).start()
        announce()
        await stopping.wait()
    finally:
        await runner.cleanup()
