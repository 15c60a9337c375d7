"""The one table of stores. A scheme that it lacks takes the general path."""

import re
from importlib.util import find_spec
from typing import NamedTuple

import fsspec
from fsspec import AbstractFileSystem

from ...cache._settings import main_scheme, spellings_of


class StoreKind(NamedTuple):
    """What is known of a store before its file, or its client, is imported."""

    schemes: tuple[str, ...]  # without their aliases
    backend: str | None = None  # the module in this folder, and the class in it
    client: str | None = None  # the fsspec class that the backend is written for
    extra: str | None = None  # installs that class
    url_options: str | None = ""  # a pattern for the URLs that may hold options; None for none
    is_thread_safe: bool = True
    is_archive: bool = False

    @property
    def spellings(self) -> list[str]:
        return [spelling for scheme in self.schemes for spelling in spellings_of(scheme)]

    def may_hold_options(self, url: str) -> bool:
        """If so, it takes the client's class to tell which, and that may be slow to import."""
        return self.url_options is not None and bool(re.search(self.url_options, url))


STORES = (
    StoreKind(("s3",), "_s3.S3Backend", "S3FileSystem", "s3", url_options=r"\?versionId="),
    StoreKind(("gs",), "_gcs.GcsBackend", "GCSFileSystem", "gcs", url_options="[#?]"),
    StoreKind(("az",), "_azure.AzureBackend", "AzureBlobFileSystem", "azure"),
    StoreKind(("hf",), "_hub.HubBackend", "HfFileSystem", url_options=None),
    StoreKind(("http", "https"), "_http.HttpBackend", "HTTPFileSystem", url_options=None),
    StoreKind(("file",), "_local.LocalBackend", "LocalFileSystem", url_options=None),
    StoreKind(("memory",), "_memory.MemoryBackend", "MemoryFileSystem", url_options=None),
    StoreKind(("zip",), is_archive=True),
    StoreKind(("tar", "libarchive"), is_archive=True, is_thread_safe=False),
    StoreKind(("ftp", "sftp", "ssh", "smb", "git"), is_thread_safe=False),
)
CLIENTS = {kind.client for kind in STORES if kind.client}


def kind_of(scheme: str) -> StoreKind:
    main = main_scheme(scheme)
    return next((kind for kind in STORES if main in kind.schemes), StoreKind((main,)))


def client_class(scheme: str) -> type[AbstractFileSystem]:
    try:
        return fsspec.get_filesystem_class(scheme)
    except ImportError as cause:
        if extra := kind_of(scheme).extra:
            raise ImportError(
                f"{scheme}:// needs a client that is not installed; "
                f"install millpond with its [{extra}] extra"
            ) from cause
        raise


def require_client(scheme: str, module: str) -> None:
    """Raises the error that names the store's extra if a module of it is missing."""
    if not find_spec(module):
        client_class(scheme)
