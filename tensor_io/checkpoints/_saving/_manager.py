"""Saves a run's steps in the background, keeps the newest, and finds them from any host.

Each step is one file, so the store's own atomic write makes it visible, and one removal drops it.
"""

import logging
import operator
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Self

from ....cache._settings import ConfigLike
from ....fs._access import open_store_to_write
from ....fs._stores.transport import ObjectChangedError
from .._loading import Framework
from .._opening import open_with_companions
from ._background import Background
from ._publish import Destination
from ._snapshot import Snapshots
from ._state import FlatState

_STEP = re.compile(r"step-([0-9]{10}|[1-9][0-9]{10,30})\.safetensors")
_ATTEMPTS = 4

_log = logging.getLogger("millpond.tensor_io")


class CheckpointManager:
    """The saved steps of one run, in the folder at `url`. `keep=None` keeps them all.

    One process saves to a folder, from one thread. Any number may read it.
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        keep: int | None = 3,
        config: ConfigLike = None,
        storage_options: Mapping[str, Any] | None = None,
        **settings: object,
    ) -> None:
        if keep is not None and (type(keep) is not int or keep < 1):
            raise ValueError(f"keep is {keep!r}; set it to 1 or more, or to None to keep all steps")
        self._store, self._folder = open_store_to_write(
            url, config=config, storage_options=storage_options, **settings
        )
        self._keep, self._snapshots, self._background = keep, Snapshots(), Background()

    def save(self, step: int, state: Any) -> None:
        """Returns once `state` may change again. It first waits for the save before it."""
        step, flat = _checked_step(step), FlatState(state)
        self._background.wait()
        shard = self._snapshots.take(flat.tensors)

        def upload() -> None:
            Destination(self._store, self._path(step)).publish([shard], flat.metadata)
            self._tidy(step)

        url = self._store.describe(self._folder)
        self._background.start(upload, failure=f"step {step} was not saved to {url}")

    def wait(self) -> None:
        """Until the latest save is whole in the store. Raises if it failed."""
        self._background.wait()

    def steps(self) -> list[int]:
        """The whole steps that the store has now, in order."""
        self._background.raise_if_failed()
        return _steps_among(self._names())

    def restore(self, step: int | None = None, *, framework: Framework | None = None) -> Any:
        """A step's state, or the newest whole one's. See `Checkpoint.restore`."""
        self._background.wait()
        for _ in range(_ATTEMPTS - 1):
            path = self._path(self._existing(step))
            with suppress(FileNotFoundError, ObjectChangedError):  # a newer save dropped it
                return self._restore(path, framework)
        return self._restore(self._path(self._existing(step)), framework)

    def follow(
        self, *, after: int | None = None, poll_seconds: float = 1, timeout: float | None = None
    ) -> Iterator[int]:
        """Yields each step once: those that are there, then each new one as it becomes whole.

        Steps up to `after` are left out. It ends when none has come for `timeout` seconds.
        """
        if not poll_seconds > 0:
            raise ValueError(f"poll_seconds is {poll_seconds!r}; set it to more than 0")
        seen, latest = set[int](), time.monotonic()
        while True:
            # Listed anew for each, since steps are dropped while the caller works.
            new = [it for it in self.steps() if it not in seen and (after is None or it > after)]
            if new:
                seen.add(new[0])
                yield new[0]
                latest = time.monotonic()
            elif timeout is not None and time.monotonic() - latest >= timeout:
                return
            else:
                time.sleep(poll_seconds if timeout is None else min(poll_seconds, timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Waits, and frees the memory that holds the copy."""
        self._snapshots = Snapshots()
        self.wait()

    def _path(self, step: int) -> str:
        return self._store.join(self._folder, f"step-{step:010}.safetensors")

    def _names(self) -> list[str]:
        try:
            paths = self._store.fs.ls(self._folder, detail=False, refresh=True)
        except FileNotFoundError:
            return []
        return [self._store.split(path.rstrip("/"))[1] for path in paths]

    def _existing(self, step: int | None) -> int:
        steps, url = self.steps(), self._store.describe(self._folder)
        if not steps:
            raise FileNotFoundError(f"{url} has no saved step; check the URL, or `steps()` first")
        if step is not None and _checked_step(step) not in steps:
            raise FileNotFoundError(f"{url} has no step {step}; its newest are {steps[-5:]}")
        return steps[-1] if step is None else step

    def _restore(self, path: str, framework: Framework | None) -> Any:
        self._store.fs.info(path, refresh=True)  # a step may be saved again
        with open_with_companions(self._store, path, ())[0] as checkpoint:
            return checkpoint.restore(framework=framework)

    def _tidy(self, saved: int) -> None:
        """Drop old steps, and what killed saves left. The next save tries again after a failure."""
        try:
            names = self._names()
            for step in _steps_among(names)[: -self._keep] if self._keep else ():
                if step != saved:
                    with suppress(FileNotFoundError):
                        self._store.fs.rm_file(self._path(step))
            is_passed = partial(_is_at_most, saved)
            Destination(self._store, self._path(saved)).clear_litter(names, is_passed)
        except OSError as error:
            _log.warning("step %d is saved, but older files were not removed: %s", saved, error)


def _checked_step(step: Any) -> int:
    with suppress(TypeError):
        if 0 <= operator.index(step) < 10**30:
            return operator.index(step)
    raise ValueError(f"step is {step!r}; give a whole number, 0 or more")


def _steps_among(names: list[str]) -> list[int]:
    return sorted(int(match[1]) for match in map(_STEP.fullmatch, names) if match)


def _is_at_most(limit: int, name: str) -> bool:
    return any(step <= limit for step in _steps_among([name]))
