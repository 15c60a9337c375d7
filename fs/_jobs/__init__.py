"""Work on whole objects: fetching them, making local copies, pinning and probing their store."""

from ._fetch import download, fetch
from ._local_path import copy_of_file, local_path, release_path
from ._pins import lease_copies, pin, unpin
from ._probe import probe

__all__ = [
    "copy_of_file",
    "download",
    "fetch",
    "lease_copies",
    "local_path",
    "pin",
    "probe",
    "release_path",
    "unpin",
]
