"""Plumbing for any layer: units, forks, threads, extras, mappings and the atomic write."""

from ._clock import boot_time, set_back_since
from ._digest import digest
from ._extras import import_extra
from ._files import FileVersion, inode_of, is_readable, replacing
from ._forks import ForkBarrier, ForkSafeLock, call_at_exit, on_first_use, start_afresh_after_forks
from ._in_flight import Turn, in_flight, is_in_flight
from ._logs import keep_logs_plain
from ._lru import Lru
from ._pages import (
    THIS_THREAD,
    FilePages,
    PageList,
    Region,
    can_drop_together,
    drop_pages,
    prefer_huge_pages,
)
from ._tasks import CannotWaitError, Task, first_done, raise_if_abandoned
from ._units import format_duration, format_setting, format_size, parse_duration, parse_size
from ._workers import Workers, shielded, start_thread

__all__ = [
    "THIS_THREAD",
    "CannotWaitError",
    "FilePages",
    "FileVersion",
    "ForkBarrier",
    "ForkSafeLock",
    "Lru",
    "PageList",
    "Region",
    "Task",
    "Turn",
    "Workers",
    "boot_time",
    "call_at_exit",
    "can_drop_together",
    "digest",
    "drop_pages",
    "first_done",
    "format_duration",
    "format_setting",
    "format_size",
    "import_extra",
    "in_flight",
    "inode_of",
    "is_in_flight",
    "is_readable",
    "on_first_use",
    "parse_duration",
    "parse_size",
    "prefer_huge_pages",
    "raise_if_abandoned",
    "replacing",
    "set_back_since",
    "shielded",
    "start_afresh_after_forks",
    "start_thread",
]

keep_logs_plain()
