"""The course of an upload, which is the same in every store."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from ....cache._base import Task, Workers, first_done
from .._backend import Backend
from ..transport import library_errors

_HELD_BYTES = 2**27  # of parts on their way, unless two are more
_MAX_REQUESTS = 8

_workers = Workers(_MAX_REQUESTS)


class Upload(NamedTuple):
    path: str
    size: int
    token: Any = None  # the store's name for it, once it has begun


class Part(NamedTuple):
    number: int  # from 1
    offset: int
    data: bytes


class Uploads(ABC):
    """Through the store's own client, which adds the user's options and its own retries."""

    max_parts = 10_000
    max_requests = _MAX_REQUESTS

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    @classmethod
    @abstractmethod
    def serves(cls, backend: Backend, folder: str) -> bool: ...

    def upload(self, path: str, parts: Iterable[bytes], *, size: int) -> str | None:
        """Returns the new version."""
        upload, offset = Upload(path, size), 0
        sent: list[Task[Any]] = []
        pending: list[Task[Any]] = []
        try:
            for number, data in enumerate(parts, 1):
                if len(data) == size:
                    return self._step(self._put_whole, upload, data)
                if number == 1:
                    upload = upload._replace(token=self._step(self._begin, upload))
                if len(pending) >= min(self.max_requests, max(2, _HELD_BYTES // len(data))):
                    done = first_done(pending) or pending[0]
                    done.result()
                    pending.remove(done)
                send = partial(self._step, self._send, upload, Part(number, offset, data))
                sent.append(_workers.submit(send))
                pending.append(sent[-1])
                offset += len(data)
            return self._step(self._finish, upload, [task.result() for task in sent])
        except BaseException:
            for task in sent:
                task.cancel()
            if upload.token:
                with suppress(OSError):
                    self._step(self._abort, upload)
            raise

    def abort_unfinished(self, folder: str, is_litter: Callable[[str], bool]) -> None:
        """Drop what killed writers left in the folder, by name, unless the store does so itself."""
        return

    @property
    def _client(self) -> Any:
        return self._backend.target

    def _step(self, step: Callable[..., Any], upload: Upload, *arguments: Any) -> Any:
        with library_errors(self._backend.describe(upload.path), retried=True):
            return step(upload, *arguments)

    @abstractmethod
    def _put_whole(self, upload: Upload, data: bytes) -> str | None: ...

    @abstractmethod
    def _begin(self, upload: Upload) -> Any: ...

    @abstractmethod
    def _send(self, upload: Upload, part: Part) -> Any:
        """Returns a receipt."""

    @abstractmethod
    def _finish(self, upload: Upload, receipts: list[Any]) -> str | None: ...

    def _abort(self, upload: Upload) -> None:
        return None
