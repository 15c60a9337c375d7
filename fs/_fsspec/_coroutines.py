"""fsspec's coroutines, for callers such as zarr that pass `asynchronous=True`."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from ...cache._base import Task, Workers
from .._objects import RemoteBlob, gather_soon
from .._stores.transport import ObjectChangedError

_MAX_INLINE_BYTES = 2**20  # reading more would hold up the event loop for over a millisecond

Result = TypeVar("Result")

# The loop's own pool has a few more threads than cores, and these mostly wait for a store.
_callers = Workers(256)


async def _finished(task: Task[Result]) -> Result:
    loop = asyncio.get_running_loop()
    done = loop.create_future()

    def ring() -> None:
        if not done.done():
            done.set_result(None)

    def call_back(_: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(ring)

    task.add_done_callback(call_back)
    try:
        await done
    except asyncio.CancelledError:
        task.cancel()
        raise
    return task.result()


def _on_a_thread(name: str) -> Callable[..., Any]:
    async def coroutine(self: Any, *args: Any, **options: Any) -> Any:
        return await _finished(_callers.submit(partial(getattr(self, name), *args, **options)))

    return coroutine


class Coroutines:
    """A cached object is read in the event loop, and a missing one is fetched with no thread."""

    async def _cat_file(
        self: Any, path: str, start: int | None = None, end: int | None = None, **options: Any
    ) -> bytes:
        if not (start or options) and end is None:
            found = gather_soon(self._catalog, self._strip(path))
            if isinstance(found, Task):
                found = await _finished(found)
            if found and not (isinstance(found, RemoteBlob) and found.size > _MAX_INLINE_BYTES):
                with suppress(ObjectChangedError):
                    return self._slice_of(found, None, None)
        return await self._cat_file_on_a_thread(path, start, end, **options)

    async def _walk(self: Any, *args: Any, **options: Any) -> AsyncIterator[Any]:
        levels = self.walk(*args, **options)
        while level := await _finished(_callers.submit(partial(next, levels, None))):
            yield level

    _cat_file_on_a_thread = _on_a_thread("cat_file")


for _name in (
    *("cat", "cat_ranges", "get", "get_file", "info", "ls", "find", "glob", "du", "expand_path"),
    *("exists", "isdir", "isfile", "size", "sizes", "pipe", "pipe_file", "put", "put_file"),
    *("copy", "cp_file", "mv", "rm", "rm_file", "mkdir", "makedirs", "touch"),
):
    setattr(Coroutines, f"_{_name}", _on_a_thread(_name))
