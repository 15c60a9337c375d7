"""Connections that one thread reads a reply from, and the process's pool of idle ones."""

import io
import os
import resource
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from ....cache._base import start_afresh_after_forks
from ._curl import Driver, Transfer
from ._errors import TransientError
from ._messages import Head, parse_head, transfer_error
from ._pace import Pace, StallError
from ._routes import Route

_POLL_SECONDS = 0.2
_FLOWING_BYTES = 2**17  # after a step that brought this much, more is likely to be there
_MAX_DRAINED_BYTES, _MAX_DRAIN_SECONDS = 2**16, 0.1
_MAX_RESERVED_BYTES = 2**26  # a reply's stated length is not trusted with more
_MAX_IDLE_LINES, _FILES_A_LINE = 256, 3
_MAX_IDLE_SECONDS = 20.0  # stores close a connection by then, and a line holds large buffers


class _Line:
    def __init__(self, origin: str) -> None:
        self.origin, self.transfer, self.driver = origin, Transfer(), Driver(kept_connections=1)
        self.idle_since = 0.0


class _IdleLines:
    """One bound for all hosts. It takes no lock, so that an interrupt cannot leave one held."""

    def __init__(self) -> None:
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._lines: deque[_Line] = deque()

    def take(self, origin: str) -> _Line:
        for line in reversed(self._lines.copy()):
            if line.origin == origin:
                with suppress(ValueError):  # another thread was first
                    self._lines.remove(line)
                    return line
        return _Line(origin)

    def keep(self, line: _Line) -> None:
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        most, lines = min(files // (4 * _FILES_A_LINE), _MAX_IDLE_LINES), self._lines
        line.idle_since = now = time.monotonic()
        lines.append(line)
        with suppress(IndexError):
            while len(lines) > most or now - lines[0].idle_since > _MAX_IDLE_SECONDS:
                lines.popleft()


_idle = _IdleLines()


class Exchange:
    """One request and its reply. Bytes move only while the caller waits for them."""

    def __init__(
        self,
        route: Route,
        method: str,
        url: str,
        lines: Iterable[bytes],
        pace: Pace,
        name: str,
        body: bytes | None = None,
    ) -> None:
        self._pace, self._name = pace, name
        self._seconds, self._seconds_midway = pace.seconds, pace.seconds_midway()
        self.code: int | None = None  # libcurl's, once the transfer has ended
        self._fault: OSError | None = None
        self._unread = memoryview(b"")  # lies in the transfer's spool
        self._left: int | None = None
        self._received = self._moved_at_check = 0
        self._waited = self._waited_at_check = 0.0
        self._is_flowing = True
        self._made_in = os.getpid()
        line = _idle.take(route.origin)
        line.transfer.configure(route.options, route.addresses)
        line.transfer.prepare(method, url.encode(), lines, body)
        line.driver.start(line.transfer)
        self._line: _Line | None = line

    def await_head(self) -> Head:
        assert self._line
        while not (head := parse_head(self._line.transfer.head.copy())):
            if self.code is not None:
                raise self._fault or transfer_error(self._name, 8, "the reply has no headers")
            self._step(self._line)
        self._left = None if "Transfer-Encoding" in head.headers else head.length
        self._seconds, self._waited_at_check = self._seconds_midway, self._waited
        return head

    def read(self, count: int) -> bytes:
        """Up to `count` bytes. What came before a fault is given first, and then the fault."""
        if not (line := self._take_line()):
            raise TransientError(f"{self._name}: the reply was given up")
        out = io.BytesIO(bytes(min(count, self._left or 0, _MAX_RESERVED_BYTES)))
        while wanted := count - out.tell():
            if self._unread:
                self._unread = self._unread[out.write(self._unread[:wanted]) :]
            elif self.code is None:
                self._step(line)
            else:
                break
        self._line = line
        if self._fault and (not out.tell() or isinstance(self._fault, StallError)):
            raise self._fault
        self._left = self._left and self._left - out.tell()
        out.truncate()
        return out.getvalue()

    def close(self) -> None:
        """Keep the connection if little is left on it."""
        if not (line := self._take_line()):
            return
        if self._left is not None and self._left <= _MAX_DRAINED_BYTES:
            until = time.monotonic() + _MAX_DRAIN_SECONDS
            while self.code is None and time.monotonic() < until:
                self._step(line, patience=_MAX_DRAIN_SECONDS)
        self._unread = memoryview(b"")
        line.driver.stop(line.transfer)
        if line.transfer.has_body:  # which also says nothing of how fast replies come
            line.transfer.forget_body()
        elif self.code == 0:
            self._pace.note_reply(self._received, self._waited)
        _idle.keep(line)

    def _take_line(self) -> _Line | None:
        """So that a line in use, interrupted or inherited is never handed to another request."""
        line, self._line = self._line, None
        return line if os.getpid() == self._made_in else None

    def _step(self, line: _Line, patience: float = _POLL_SECONDS) -> None:
        began, transfer = time.monotonic(), line.transfer
        if not self._is_flowing:
            line.driver.wait(patience)
        transfer.body.empty()
        for _, code in line.driver.advance():
            self.code = code
            self._fault = transfer_error(self._name, code, transfer.explain(code)) if code else None
        self._unread = transfer.body.view()
        self._is_flowing = len(self._unread) >= _FLOWING_BYTES
        self._received += len(self._unread)
        # Capped, since a process that was stopped or starved has not been waiting for the store.
        self._waited += min(time.monotonic() - began, 5 * _POLL_SECONDS)
        if self._received - self._moved_at_check >= self._pace.least_rate() * self._seconds:
            self._moved_at_check, self._waited_at_check = self._received, self._waited
        elif self.code is None and self._waited - self._waited_at_check >= self._seconds:
            moved = self._received + transfer.sent_bytes()
            try:
                self._pace.check(moved - self._moved_at_check, self._seconds, self._name)
            except StallError as error:
                self._unread, self._fault, self.code = memoryview(b""), error, -1
            self._moved_at_check, self._waited_at_check = moved, self._waited
