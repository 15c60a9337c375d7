"""What each kind of store calls identity and version, and how one version of it is read."""

from ._backend import Backend, Body, Listing, Request, Scan, Target
from ._choosing import backend_for, target_of
from ._download import Download
from ._info import FOLDER, FolderPath, ObjectInfo
from ._table import client_class, kind_of
from ._uploads import Uploads, uploads_to

__all__ = [
    "FOLDER",
    "Backend",
    "Body",
    "Download",
    "FolderPath",
    "Listing",
    "ObjectInfo",
    "Request",
    "Scan",
    "Target",
    "Uploads",
    "backend_for",
    "client_class",
    "kind_of",
    "target_of",
    "uploads_to",
]
