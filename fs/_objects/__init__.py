"""One version of one object, and how objects are found and listed."""

from ._blob import Blob, Progress, chunks_of
from ._catalog import Catalog, entry_in
from ._cut_off import KeepingCatalog, with_own_keep_first
from ._errand import Gathered
from ._gathering import gather, gather_soon, prefetch_together
from ._keeps import Keep, contents_of, file_keep, filed_for, keep_of, offline_view
from ._local_blob import LocalBlob
from ._locating import Url, as_shown, clean_url, is_at, is_plain_local, is_under, locate
from ._remote_blob import RemoteBlob
from ._remote_source import DEFAULT_BLOCK_SIZE, Survey
from ._selection import Choice, Chosen, Selection, require_files, select
from ._shared_tier import shared_store

__all__ = [
    "DEFAULT_BLOCK_SIZE",
    "Blob",
    "Catalog",
    "Choice",
    "Chosen",
    "Gathered",
    "Keep",
    "KeepingCatalog",
    "LocalBlob",
    "Progress",
    "RemoteBlob",
    "Selection",
    "Survey",
    "Url",
    "as_shown",
    "chunks_of",
    "clean_url",
    "contents_of",
    "entry_in",
    "file_keep",
    "filed_for",
    "gather",
    "gather_soon",
    "is_at",
    "is_plain_local",
    "is_under",
    "keep_of",
    "locate",
    "offline_view",
    "prefetch_together",
    "require_files",
    "select",
    "shared_store",
    "with_own_keep_first",
]
