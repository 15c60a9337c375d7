"""Work on whole objects: fetching them, making local copies and probing their store."""

from ._fetch import download, fetch, lease_copies
from ._local_path import copy_of_file, local_path
from ._probe import probe

__all__ = ["copy_of_file", "download", "fetch", "lease_copies", "local_path", "probe"]
