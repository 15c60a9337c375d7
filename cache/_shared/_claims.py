"""How hosts divide the work: whoever first creates a block's claim fetches it, and the rest wait.

A claim is only advice. If one is lost, ignored or outlived, a block is fetched twice.
No clocks are compared: a holder is dead once its claim has stayed the same for a while.
"""

import os
import threading
import time
from collections.abc import Hashable
from contextlib import suppress
from enum import Enum, auto
from functools import partial

from .._base import Workers, call_at_exit, start_afresh_after_forks, start_thread
from ._guard import GuardedStore, Unavailable

_BEAT_SECONDS, _DEAD_SECONDS = 1.5, 7.0
_CALLS_A_BEAT = 8  # a write behind the holder's uploads may take as long as this many looks


class Holder(Enum):
    ALIVE = auto()
    DEAD = auto()
    GONE = auto()  # it has given the claim back


class Claims:
    def __init__(self, store: GuardedStore, *, concurrency: int) -> None:
        self._store, self._beaters = store, Workers(concurrency)
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._owner, self._beats = os.urandom(8).hex(), 0
        self._held: dict[str, threading.Lock] = {}  # so that no beat comes after the release
        self._dead: set[Hashable] = set()  # so that a dead host's many claims cost one wait
        self._is_beating = threading.Lock()

    def take(self, name: str) -> bool:
        # Looking first spares most contests, which cost seconds on some servers.
        if self._store.stamp(name) is not None or not self._store.create(name, self._beat_text()):
            return False
        self._held[name] = threading.Lock()
        call_at_exit(self.release_all)
        if self._is_beating.acquire(blocking=False) and not start_thread(self._beat):
            self._is_beating.release()
        return True

    def release(self, name: str) -> None:
        if turn := self._held.pop(name, None):
            with turn, suppress(Unavailable):
                self._store.delete(name)

    def release_all(self) -> None:
        deadline = time.monotonic() + 1  # the process is leaving, perhaps on Ctrl-C
        for name in list(self._held):
            if time.monotonic() < deadline:
                self.release(name)

    def watch(self, name: str) -> "Watch":
        return Watch(self._store, name, self._dead)

    def _beat_text(self) -> bytes:
        return f"{self._owner} {self._beats}".encode()

    def _renew(self, name: str, turn: "threading.Lock") -> None:
        with turn, suppress(Unavailable):
            if self._held.get(name) is turn:
                self._store.put(name, self._beat_text())

    def _beat(self) -> None:
        while True:
            lasting = dict(self._held)
            time.sleep(_BEAT_SECONDS)
            self._beats += 1
            for name, turn in lasting.items():
                if not turn.locked():  # else its last beat is still on its way
                    self._beaters.run(partial(self._renew, name, turn))
            if not self._held:
                self._is_beating.release()
                # A claim made just now saw the beat going, and relies on it.
                if not self._held or not self._is_beating.acquire(blocking=False):
                    return


class Watch:
    """One waiter's view of another host's claim."""

    def __init__(self, store: GuardedStore, name: str, dead: set[Hashable]) -> None:
        self._store, self._name, self._dead = store, name, dead
        self._seen: Hashable | None = None
        self._seen_at = 0.0

    def look(self) -> Holder:
        if (stamp := self._store.stamp(self._name)) is None:
            return Holder.GONE
        if stamp != self._seen:
            self._seen, self._seen_at = stamp, time.monotonic()
        # Where our own calls are slow, so are the holder's beats.
        allowed = _DEAD_SECONDS + _CALLS_A_BEAT * self._store.slowest_lately()
        if stamp not in self._dead and time.monotonic() - self._seen_at <= allowed:
            return Holder.ALIVE
        if stamp:  # a claim is empty while it is being written
            self._dead.add(stamp)
        return Holder.DEAD
