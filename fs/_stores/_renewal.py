"""When to look for credentials again, such as after a login."""

import os
import time
from collections.abc import Callable

from ...cache._base import ForkSafeLock

_MIN_GAP_SECONDS = 1.0


class Renewal:
    """Looking may cost requests of its own, so a refusal alone is no reason to."""

    def __init__(self, variables: str, files: Callable[[], object] = tuple) -> None:
        """`variables` is how their names begin, and `files` gives the state of the others."""
        self._variables, self._files, self._lock = variables, files, ForkSafeLock()
        self._seen, self._renewed_at = self._sources(), float("-inf")

    def attempt(self, forget: Callable[[], None], *, asked_at: float, expired: bool) -> bool:
        """Whether a request that was signed at `asked_at` may fare better now."""
        with self._lock:
            sources = self._sources()
            is_due = expired and time.monotonic() - self._renewed_at > _MIN_GAP_SECONDS
            if sources != self._seen or (is_due and self._renewed_at < asked_at):
                forget()
                self._seen, self._renewed_at = sources, time.monotonic()
            return self._renewed_at >= asked_at

    def _sources(self) -> int:
        variables = [pair for pair in os.environ.items() if pair[0].startswith(self._variables)]
        return hash((*variables, self._files()))
