"""How large the cache folder may grow.

`v1/limit` holds the folder's own cap, as the JSON {"format": 1, "bytes": N}. It outranks each
process's `disk_bytes`. One that cannot be read counts as none.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

from .._base import replacing
from .._settings import CacheConfig, DefaultCap
from ._folder import FIXED_BYTES, Folder

_SPARE_VOLUME_BYTES = 256 * 2**20  # or a twentieth of a small volume
_DEFAULT_SPARE_PARTS = 5  # Kubernetes starts evicting when 15% of a volume is left


def folder_limit(folder: Folder) -> int | None:
    with suppress(OSError, ValueError, RecursionError), open(f"{folder.root}/limit", "rb") as file:
        match json.loads(file.read(256)):
            case {"format": 1, "bytes": int(limit)} if limit > 0:
                return limit
    return None


def set_folder_limit(folder: Folder, limit: int | None) -> None:
    if limit is None:
        Path(folder.root, "limit").unlink(missing_ok=True)
        return
    folder.create()
    with replacing(f"{folder.root}/limit") as file:
        file.write(json.dumps({"format": 1, "bytes": limit}).encode())


def disk_cap(config: CacheConfig) -> int:
    """The cap in force, for planning. It is 0 for a process that has the disk tier turned off."""
    return config.disk_bytes and (folder_limit(Folder.at(config.cache_dir)) or config.disk_bytes)


def room_for_entries(folder: Folder, disk_bytes: int, *, used: int) -> int:
    """The most that all entries may take just now, given that they take `used` bytes."""
    limit, volume = folder_limit(folder), os.statvfs(folder.root)
    whole, reachable = volume.f_blocks * volume.f_frsize, used + volume.f_bavail * volume.f_frsize
    spare = min(_SPARE_VOLUME_BYTES, whole // 20)
    if limit is None and isinstance(disk_bytes, DefaultCap):
        # On a volume that others have nearly filled, the cache still gets half of what is left.
        spare = max(spare, min(whole // _DEFAULT_SPARE_PARTS, reachable // 2))
    return min((limit or disk_bytes) - FIXED_BYTES, reachable - spare)
