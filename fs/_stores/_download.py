"""A download that survives faults, and hands on only the version that was opened."""

import io
import time
from functools import partial

from ...cache._blocks import RangeIgnoredError
from ...cache._counting import note_latency
from ._backend import Backend, Body
from ._info import ObjectInfo
from .transport import Backoff, TransientError, changed_error, with_retries

_RECHECK_BYTES = 4 * 2**20  # read from an unpinned stream between two checks of the version


class Download:
    """Bytes `start` to `stop`; with a `stop` of None, the whole object whatever its size.

    `is_checked` says that the caller will compare what it gets with known checksums.
    """

    def __init__(
        self,
        backend: Backend,
        path: str,
        entry: ObjectInfo,
        start: int,
        stop: int | None,
        is_checked: bool,
    ) -> None:
        self._backend, self._path, self._entry = backend, path, entry
        self._start, self._position, self._stop = start, start, stop
        self._body: Body | None = None
        self.answered_at = 0.0  # by time.monotonic
        self._checked = io.BytesIO()  # received and confirmed, but not yet read
        self._needs_check = self._ended = False
        self._resumable = stop is not None
        self._can_be_pieced = is_checked or entry.version is not None

    def read(self, count: int) -> bytes:
        data = self._checked.read(count)
        if len(data) == count:
            return data
        wanted = count - len(data)
        received = self._receive(wanted)
        if self._needs_check:
            if self._body and not self._body.is_one_reply:
                received += self._receive(max(0, _RECHECK_BYTES - wanted))
            self._confirm_version()
            self._checked = io.BytesIO(received)
            received = self._checked.read(wanted)
        return data + received if data else received

    @property
    def received_bytes(self) -> int:
        return self._position - self._start

    def close(self) -> None:
        if self._body:
            self._body.close()
        self._body = None

    def _receive(self, count: int) -> bytes:
        if self._stop is not None:
            count = min(count, self._stop - self._position)
        parts, backoff = list[bytes](), None
        while count and not self._ended:
            backoff = backoff or Backoff(self._backend.stats)
            try:
                body = self._body or self._connect()
                self.answered_at = self.answered_at or time.monotonic()
                if part := body.read(count):
                    received = len(part)
                    self._backend.stats.bytes_fetched += received
                    self._needs_check |= not body.pinned and self._entry.version is not None
                    self._position += received
                    count, backoff = count - received, None
                    parts.append(part)
                elif self._stop is None:
                    self._ended = True
                else:
                    raise TransientError(f"{self._url}: the reply stopped short")
            except TransientError as error:
                self.close()
                if not self._can_be_pieced and self._position > self._start:
                    raise  # nothing shows that the rest would be of the same version
                assert backoff
                end = "the end" if self._stop is None else self._stop
                backoff.pause(error, doing=f" at bytes {self._position} to {end}")
        return b"".join(parts)

    def _connect(self) -> Body:
        backend, path, entry = self._backend, self._path, self._entry
        if self._resumable:
            try:
                ranged = partial(backend.open, path, entry, self._position, self._stop)
                self._body = backend.hedger.open(ranged)
                return self._body
            except RangeIgnoredError:
                if self._position == self._start:
                    raise
                self._resumable = False
        started = time.monotonic()
        self._body = body = backend.open(path, entry, 0, None)
        note_latency(backend.stats, time.monotonic() - started)
        left = self._position
        while left:
            if not (skipped := len(body.read(min(left, _RECHECK_BYTES)))):
                raise TransientError(f"{self._url}: the reply stopped short")
            backend.stats.bytes_fetched += skipped
            left -= skipped
        return body

    def _confirm_version(self) -> None:
        try:
            found = with_retries(partial(self._backend.stat, self._path), self._backend.stats)
        except FileNotFoundError:
            found = None
        if not found or found.token != self._entry.token:
            raise changed_error(self._url)
        self._needs_check = False
        if self._body and self._body.is_one_reply:
            self._body = self._body._replace(pinned=True)

    @property
    def _url(self) -> str:
        return self._backend.describe(self._path)
