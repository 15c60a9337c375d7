"""Sends small objects' requests, all from one thread that does nothing else.

It makes no system call for a single object. Each would hand the GIL to another thread and then
wait for it, which costs more than the call.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence

from ...cache._base import Turn, Workers
from .._stores.transport import Get, Multiplexer
from ._errand import Attempt, Errand

_MAX_UNBOOKED_BYTES = 2**25
_POLL_SECONDS = 0.1


class Requester:
    """Every errand that it is sent comes back through `hand_back`."""

    def __init__(
        self,
        concurrency: int,
        *,
        suits: Callable[[str], bool],
        hand_back: Callable[[list[Attempt]], None],
    ) -> None:
        self._concurrency, self._suits, self._hand_back = concurrency, suits, hand_back
        self._thread = Workers(1)
        self._queue: deque[Errand] = deque()
        self._multiplexer: Multiplexer[Errand] | None = None
        self._is_waiting = False
        self._received_bytes = self._booked_bytes = 0  # each is changed by one thread
        self._running: set[Errand] = set()
        self._turns: list[Turn] = []  # one for each request, and perhaps one that is not yet due

    @property
    def queued(self) -> int:
        return len(self._queue)

    def send(self, errands: Sequence[Errand]) -> None:
        self._queue += errands
        self._thread.run(self._serve)
        self._wake()

    def note_booked(self, size: int) -> None:
        self._booked_bytes += size
        if self._queue:
            self._wake()

    def _wake(self, _: object = None) -> None:
        if self._is_waiting and self._multiplexer is not None:
            self._multiplexer.wake()

    def _serve(self) -> None:
        try:
            if self._queue:
                self._run()
        except BaseException as error:
            left = [*self._running, *(self._queue.popleft() for _ in range(len(self._queue)))]
            self._multiplexer, self._running = None, set()
            bug = None if isinstance(error, OSError) else error
            self._hand_back([Attempt(errand, bug=bug) for errand in left])
        finally:
            while self._turns:
                self._turns.pop().leave()

    def _run(self) -> None:
        if self._multiplexer is None:
            self._multiplexer = Multiplexer(self._concurrency)
        requests, running = self._multiplexer, self._running
        while self._queue or running:
            ended: list[Attempt] = []
            while self._can_start():
                running.add(errand := self._queue.popleft())
                if unsent := self._start(errand, requests):
                    running.remove(errand)
                    self._hand_back([unsent])
            for errand, reply in requests.collect():
                running.remove(errand)
                self._received_bytes += len(reply.body) if reply else 0
                ended.append(Attempt(errand, reply, not reply))
            if ended:
                self._hand_back(ended)
                while len(self._turns) > len(running) and self._turns[0].is_wanted:
                    self._turns.pop(0).leave()
                continue
            self._is_waiting = True
            if (running or self._queue) and not self._can_start():
                requests.wait(_POLL_SECONDS)
            self._is_waiting = False

    def _can_start(self) -> bool:
        if not self._queue or (running := len(self._running)) >= self._concurrency:
            return False
        if self._received_bytes - self._booked_bytes > _MAX_UNBOOKED_BYTES:
            return False
        if len(self._turns) <= running:
            self._turns.append(turn := Turn(self._queue[0].catalog.config.concurrency))
            turn.admitted.add_done_callback(self._wake)
        if not running:
            self._turns[0].wait()
        return self._turns[running].admitted.done()

    def _start(self, errand: Errand, requests: Multiplexer[Errand]) -> Attempt | None:
        """None if its request is under way."""
        try:
            if errand.done() or not self._suits(errand.store) or not (get := _describe(errand)):
                return Attempt(errand)
            errand.asked_at = time.time()
            requests.start(errand, get)
        except OSError:
            return Attempt(errand, has_failed=True)
        return None


def _describe(errand: Errand) -> Get | None:
    backend, size = errand.catalog.backend, errand.catalog.config_for(errand.path).block_size
    if not (request := backend.get_request(errand.path, None, 0, size)):
        return None
    url, headers = request.url, request.headers
    if request.follow:
        url, headers = request.transport.as_a_browser(url, headers, request.name)
    limit = max(size, 2**16)  # an error's text must fit too
    return Get(request.transport, url, headers, request.name, limit, backend.hedger)
