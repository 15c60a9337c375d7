"""Plumbing for any layer: units, forks, threads, extras, mappings and the atomic write."""

from ._digest import digest
from ._extras import import_extra
from ._files import FileVersion, inode_of, replacing
from ._forks import ForkBarrier, ForkSafeLock, call_at_exit, on_first_use, start_afresh_after_forks
from ._pages import FilePages, Region
from ._units import format_duration, format_setting, format_size, parse_duration, parse_size
from ._workers import Workers

__all__ = [
    "FilePages",
    "FileVersion",
    "ForkBarrier",
    "ForkSafeLock",
    "Region",
    "Workers",
    "call_at_exit",
    "digest",
    "format_duration",
    "format_setting",
    "format_size",
    "import_extra",
    "inode_of",
    "on_first_use",
    "parse_duration",
    "parse_size",
    "replacing",
    "start_afresh_after_forks",
]
