"""One version of one object, and how objects are found and listed."""

from ._blob import Blob, Progress, chunks_of
from ._catalog import Catalog, entry_in
from ._gathering import Gathered, gather, gather_soon
from ._local_blob import LocalBlob
from ._locating import Url, clean_url, is_plain_local, is_under, locate
from ._remote_blob import RemoteBlob
from ._remote_source import DEFAULT_BLOCK_SIZE, Survey
from ._selection import Chosen, Selection, require_files, select

__all__ = [
    "DEFAULT_BLOCK_SIZE",
    "Blob",
    "Catalog",
    "Chosen",
    "Gathered",
    "LocalBlob",
    "Progress",
    "RemoteBlob",
    "Selection",
    "Survey",
    "Url",
    "chunks_of",
    "clean_url",
    "entry_in",
    "gather",
    "gather_soon",
    "is_plain_local",
    "is_under",
    "locate",
    "require_files",
    "select",
]
