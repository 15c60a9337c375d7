"""Moves an object's bytes from the cache to a client's socket.

A thread sends mapped blocks straight to the socket. Through the event loop they would be copied
twice more, on one core, into buffers that a slow client keeps full.
"""

import select
import socket
import threading
from collections import Counter
from typing import Self

from ....cache._blocks import ReadAhead
from ._downloads import Download

STALL_SECONDS = 300  # a client that takes no byte for this long is cut off
_HEAD_BYTES = 2**16
_WHOLE_BYTES = 2**18  # a reply up to this size is read in one piece
_MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES = 2**17, 2**22
_ALL_CHUNKS_BYTES, _ALL_AHEAD_BYTES = 2**25, 2**28  # divided among the transfers under way
_STEP_BYTES = 2**23  # of reading ahead, so that neighbouring blocks share a request
_HOLD_MILLISECONDS = 50


class Transfers:
    """The transfers under way, by version of object."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[object] = Counter()
        self.total = 0

    @property
    def objects(self) -> int:
        return max(1, len(self._counts))

    def add(self, key: object) -> None:
        with self._lock:
            self._counts[key] += 1
            self.total += 1

    def remove(self, key: object) -> bool:
        """Whether it was the last one of its object."""
        with self._lock:
            self._counts -= Counter([key])
            self.total -= 1
            return key not in self._counts


class Transfer:
    """One reply's body. It holds no bytes while its client is not taking any."""

    def __init__(self, download: Download, transfers: Transfers) -> None:
        self.download, self._blob, self._transfers = download, download.blob, transfers
        blob, start, stop = download.blob, download.span.start, download.span.stop
        self._at, self._stop, self._key = start, stop, (blob.identity, blob.version)
        blocks = min(_STEP_BYTES, self._window_bytes() // 4) // blob.block_size
        self._step = step = max(1, blocks) * blob.block_size
        edges = range(start - start % step, stop, step)
        self._ahead = ReadAhead(([(blob, max(at, start), min(at + step, stop))] for at in edges), 0)

    def __enter__(self) -> Self:
        self._transfers.add(self._key)
        return self

    def __exit__(self, *_: object) -> None:
        if self._transfers.remove(self._key) and not self.is_done:  # else others count on it
            self._ahead.close()

    @property
    def is_done(self) -> bool:
        return self._at >= self._stop

    @property
    def sent_bytes(self) -> int:
        return self._at - self.download.span.start

    def read_head(self) -> bytes:
        """The first bytes. They are read before the status is sent, so that it can be an error."""
        start, stop = self._at, self._stop
        if stop - start > _WHOLE_BYTES:
            self._fetch_ahead()
            stop = start + _HEAD_BYTES - start % _HEAD_BYTES
        head, self._at = self._blob.read(start, stop), stop
        return head

    def send_rest(self, client: socket.socket) -> None:
        """Returns early if the client goes. Raises if the bytes cannot be had."""
        writable = select.poll()
        writable.register(client, select.POLLOUT)
        size = _MIN_CHUNK_BYTES
        while not self.is_done and writable.poll(STALL_SECONDS * 1000):
            self._fetch_ahead()
            while size > _MIN_CHUNK_BYTES and size * self._transfers.total > _ALL_CHUNKS_BYTES:
                size //= 2
            stop = min(self._at + size - self._at % size, self._stop)
            with self._blob.map(self._at, stop) as chunk:
                if not self._send(chunk, client, writable):
                    return
            size = min(2 * size, _MAX_CHUNK_BYTES) if self._at == stop else _MIN_CHUNK_BYTES

    def _send(self, chunk: memoryview, client: socket.socket, writable: "select.poll") -> bool:
        """As much as the client takes without a pause. False if it has gone."""
        start, stop = self._at, self._at + len(chunk)
        patience = _HOLD_MILLISECONDS if self._blob.caches else STALL_SECONDS * 1000
        while self._at < stop and writable.poll(patience):
            try:
                self._at += client.send(chunk[self._at - start :])
            except BlockingIOError:
                continue
            except OSError:
                return False
        return True

    def _fetch_ahead(self) -> None:
        self._ahead.window_bytes = self._window_bytes()
        self._ahead.reach(self._at // self._step - self.download.span.start // self._step)

    def _window_bytes(self) -> int:
        objects, room = self._transfers.objects, self._blob.cache.prefetch_bytes
        return min(max(_ALL_AHEAD_BYTES // objects, _STEP_BYTES * 2), room // objects)
