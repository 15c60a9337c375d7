"""Waiting out an outage.

A request gives up within seconds, so that it holds no worker and no claim for long. It is whoever
needs the answer that waits, for as long as their own settings say, and then asks again.
"""

import logging
import math
import time

from ....cache._base import format_duration
from ._errors import StoreUnreachableError

_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.5, 5.0

_log = logging.getLogger("millpond.fs")
# The stores that have answered this process or its parent, and whether an outage was announced.
_is_announced: dict[str, bool] = {}


def note_answer(store: str) -> None:
    if _is_announced.get(store):
        _log.info("%r answers again", store)
    _is_announced[store] = False


class Patience:
    """One caller's wait for one answer. `store` names the host."""

    def __init__(self, store: str, seconds: float) -> None:
        self._store, self._seconds = store, seconds
        self._started, self._pause = time.monotonic(), _FIRST_PAUSE_SECONDS

    def wait_out(self, error: BaseException) -> None:
        """Returns when it is time to ask again. Raises the error if waiting cannot help."""
        asked = getattr(error, "wait_seconds", 0.0)
        # A store that never answered is more likely mistyped than down.
        is_known = self._store in _is_announced or asked > 0
        if not (isinstance(error, StoreUnreachableError) and is_known and self._seconds):
            raise error
        if (left := self._seconds - (time.monotonic() - self._started)) <= 0:
            raise StoreUnreachableError(
                f"{error}; to wait longer than {format_duration(self._seconds)}, raise patience"
            ) from None
        if not _is_announced.get(self._store):
            _is_announced[self._store] = True
            limit = "" if left == math.inf else f" for up to {format_duration(self._seconds)}"
            _log.warning("waiting%s for the store: %r", limit, str(error).partition("; ")[0])
        time.sleep(min(max(self._pause, asked), left))
        self._pause = min(2 * self._pause, _MAX_PAUSE_SECONDS)
