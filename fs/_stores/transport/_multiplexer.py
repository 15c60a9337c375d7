"""Many small GETs from one thread, which costs far less than a thread for each."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from ._client import Transport
from ._messages import UNTRUSTED, Headers, header_lines, parse_head
from ._pace import StallError
from ._retries import Hedger
from ._routes import Route

if TYPE_CHECKING:
    from ._curl import Transfer

_CHECK_SECONDS = 0.1
_MAX_KEPT_BODY_BYTES = 2**18  # a spool never shrinks

Tag = TypeVar("Tag")


class WholeReply(NamedTuple):
    status: int
    headers: Headers
    body: bytes
    seconds: float


class Get(NamedTuple):
    transport: Transport
    url: str
    headers: Mapping[str, str]
    name: str
    max_bytes: int
    hedger: Hedger  # which knows how soon the reply should begin


@dataclass(slots=True)
class _Running(Generic[Tag]):
    tag: Tag
    get: Get
    route: Route
    started: float
    checked: float
    received_at_check: int = 0


class Multiplexer(Generic[Tag]):
    """One attempt at each request, with no redirects. For one thread at a time, but for `wake`."""

    def __init__(self, connections: int) -> None:
        from ._curl import Driver, Transfer  # a warm cache needs no client

        self._driver, self._new_transfer = Driver(kept_connections=connections), Transfer
        self._running: dict[Transfer, _Running[Tag]] = {}
        self._idle: list[Transfer] = []
        self._next_check = 0.0
        self.wait, self.wake = self._driver.wait, self._driver.wake

    def __len__(self) -> int:
        return len(self._running)

    def start(self, tag: Tag, get: Get) -> None:
        route = get.transport.router.route(get.url, get.name, is_recent_enough=bool(self._running))
        transfer = self._idle.pop() if self._idle else self._new_transfer()
        transfer.configure(route.options, route.addresses)
        transfer.prepare("GET", get.url.encode(), header_lines(get.headers, get.name))
        transfer.limit(get.max_bytes)
        self._driver.start(transfer)
        self._running[transfer] = _Running(tag, get, route, now := time.monotonic(), now)
        get.transport.stats.requests += 1

    def collect(self) -> list[tuple[Tag, WholeReply | None]]:
        """The requests that have ended. None for one that failed, stalled or was too long."""
        ended, outcomes = list(self._driver.advance()), list[tuple[Tag, WholeReply | None]]()
        now = time.monotonic()
        for transfer, code in ended:
            running, reply = self._running.pop(transfer), None
            if not code and (head := parse_head(transfer.head.copy())):
                reply = WholeReply(*head, transfer.body.copy(), now - running.started)
                if len(reply.body) <= _MAX_KEPT_BODY_BYTES:
                    self._idle.append(transfer)
            get = running.get
            if code == UNTRUSTED and get.transport.router.distrust(running.route, get.name):
                self.start(running.tag, get)
            else:
                outcomes.append((running.tag, reply))
        if now >= self._next_check:
            self._next_check = now + _CHECK_SECONDS
            for transfer in [it for it in self._running if self._has_stalled(it, now)]:
                self._driver.stop(transfer)
                outcomes.append((self._running.pop(transfer).tag, None))
        return outcomes

    def _has_stalled(self, transfer: "Transfer", now: float) -> bool:
        running = self._running[transfer]
        if not transfer.head.measure():
            return now - running.started > running.get.hedger.overdue_seconds
        pace = running.get.transport.pace
        if now - running.checked >= (seconds := pace.seconds_midway()):
            received = transfer.body.measure()
            try:
                pace.check(received - running.received_at_check, seconds, running.get.name)
            except StallError:
                return True
            running.checked, running.received_at_check = now, received
        return False
