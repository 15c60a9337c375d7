"""The fsspec interface: the filesystem, its files, snapshots and URL schemes."""

from ._file import CachedFile
from ._filesystem import CachedFileSystem, filesystem_over
from ._schemes import S3, Abfs, Az, Gcs, Gs, Hf, Http, Https
from ._snapshot import Snapshot

__all__ = [
    "S3",
    "Abfs",
    "Az",
    "CachedFile",
    "CachedFileSystem",
    "Gcs",
    "Gs",
    "Hf",
    "Http",
    "Https",
    "Snapshot",
    "filesystem_over",
]
