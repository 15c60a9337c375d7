"""A store's own file opened for writing, which tells the cache when its contents land."""

import io
from collections.abc import Callable
from typing import Any


class WrittenFile(io.BufferedIOBase):
    def __init__(self, file: Any, changed: Callable[[], None]) -> None:
        self._file, self._changed = file, changed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def _then_changed(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        finally:
            self._changed()

    def close(self) -> None:
        if not self.closed:
            try:
                super().close()
            finally:
                self._then_changed(self._file.close)

    def commit(self) -> None:
        self._then_changed(self._file.commit)

    def flush(self, *args: Any, **options: Any) -> None:
        if not self._file.closed:
            self._file.flush(*args, **options)

    def write(self, data: Any, /) -> int:
        return self._file.write(data)

    def read(self, count: int | None = -1, /) -> bytes:
        return self._file.read(count)

    def seek(self, offset: int, whence: int = 0, /) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()

    def truncate(self, size: int | None = None, /) -> int:
        return self._file.truncate(size)

    def readable(self) -> bool:
        return self._file.readable()

    def writable(self) -> bool:
        return self._file.writable()

    def seekable(self) -> bool:
        return self._file.seekable()
