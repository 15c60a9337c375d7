"""Where the cache folder and the user's config are when nobody says."""

import logging
import os
import re
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from platformdirs import site_config_path, user_cache_path, user_config_path

_MOUNTS = Path("/proc/self/mounts")
_SCRATCH_FOLDERS = ("/var/tmp", "/tmp")  # the first outlasts a restart
_NETWORK_KINDS = re.compile(
    r"nfs\d*|cifs|smb\d*|lustre|gpfs|beegfs|ceph|afs|panfs|wekafs"
    r"|fuse\.(glusterfs|sshfs|ceph-fuse|juicefs)"
)

_log = logging.getLogger("millpond.cache")


def config_folders() -> list[Path]:
    """The site's, then the user's."""
    return [it for it in map(_known, (site_config_path, user_config_path)) if it]


def default_cache_dir() -> Path:
    """The user's cache folder, or one on this host if there is none or it is on the network."""
    return _choose_cache_dir(_known(user_cache_path))


def _known(find: Callable[[str], Path]) -> Path | None:
    """None for a user with no home folder."""
    with suppress(RuntimeError, KeyError):
        if (path := find("millpond")).is_absolute():
            return path
    return None


@cache  # so that it warns once
def _choose_cache_dir(usual: Path | None) -> Path:
    if usual is None or not _can_be_made(usual):
        reason = "there is no home folder to write in"
    elif kind := _network_kind(usual):
        reason = f"{usual} is on a network filesystem ({kind})"
    else:
        return usual
    holds_a_cache = usual is not None and os.path.isdir(usual / "v1")
    if not holds_a_cache and (scratch := _private_scratch()):
        _log.warning("%s, so the cache is in %s; set cache_dir to choose another", reason, scratch)
        return scratch
    if usual is None:
        raise ValueError(f"{reason}; set cache_dir or MILLPOND_CACHE_DIR to a local folder")
    if _network_kind(usual):
        _log.warning("%s, which is slow and for one host at a time; set cache_dir", reason)
    return usual


def _can_be_made(folder: Path) -> bool:
    nearest = next(it for it in (folder, *folder.parents) if os.path.lexists(it))
    return os.access(nearest, os.W_OK)


def _network_kind(path: Path) -> str | None:
    """The type of the path's filesystem, if that is a network's and the system tells."""
    real, kinds = Path(os.path.realpath(path)), dict[Path, str]()
    with suppress(OSError):
        for line in os.fsdecode(_MOUNTS.read_bytes()).splitlines():
            _, point, kind, *_ = line.split(" ")
            kinds[Path(point.replace("\\040", " "))] = kind
    kind = next((kinds[it] for it in (real, *real.parents) if it in kinds), "")
    return kind if _NETWORK_KINDS.fullmatch(kind) else None


def _private_scratch() -> Path | None:
    """Anyone may write in these folders, so one that somebody else has made is of no use."""
    for scratch in _SCRATCH_FOLDERS:
        folder = Path(scratch, f"millpond-{os.geteuid()}")
        with suppress(OSError):
            folder.mkdir(0o700, exist_ok=True)
            status = folder.lstat()
            is_ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
            if is_ours and not status.st_mode & 0o077 and not _network_kind(folder):
                return folder
    return None
