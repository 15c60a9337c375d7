"""Telling whether a signal handler or a finalizer has interrupted the holder of a lock."""

import inspect
import sys
import weakref
from types import FrameType

from ._forks import holds_any_lock

_MODULES_WITH_LOCKS = {"logging", "importlib._bootstrap"}  # that our threads use too


def may_block_others(*, is_worker: bool) -> bool:
    """Whether this thread is in such a call, over code that other threads may be waiting for.

    It reads the stack, so it is only for a wait that has already lasted long.
    """
    frame: FrameType | None = sys._getframe()
    while frame and not _interrupts(frame):
        frame = frame.f_back
    if frame and (is_worker or holds_any_lock()):
        return True
    while frame and frame.f_globals.get("__name__") not in _MODULES_WITH_LOCKS:
        frame = frame.f_back
    return frame is not None


def _interrupts(frame: FrameType) -> bool:
    if frame.f_code.co_name == "__del__" or frame.f_code is weakref.finalize.__call__.__code__:
        return True
    # A signal handler is given the frame that it interrupts.
    names, rest, _, values = inspect.getargvalues(frame)
    extra = values.get(rest or "")
    arguments = [*map(values.get, names), *(extra if isinstance(extra, tuple) else ())]
    return frame.f_back is not None and any(it is frame.f_back for it in arguments)
