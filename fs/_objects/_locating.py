"""From a URL to its store and path, without importing the store's client."""

import os
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from fsspec import available_protocols, registry
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from ...cache._settings import CacheConfig, main_scheme, without_prefix
from .._stores import Target, kind_of
from .._stores.transport import redact
from ._catalog import Catalog
from ._cut_off import KeepingCatalog

Url = str | os.PathLike[str]


def clean_url(url: Url) -> str:
    """The URL with its scheme in lower case, and no space around it."""
    text = os.fspath(url)
    scheme, mark, rest = text.strip().partition("://")
    return scheme.lower() + mark + rest if mark else text


def is_plain_local(url: str) -> bool:
    """Whether it is a local path with no request to cache it."""
    if url != without_prefix(url):
        return False
    scheme, mark, _ = url.partition("://")
    return not mark or (main_scheme(scheme) == "file" and "::" not in url)


def locate(
    url: Url, config: CacheConfig, storage_options: Mapping[str, Any] | None
) -> tuple[Catalog, str]:
    url, options = without_prefix(clean_url(url)), dict(storage_options or {})
    protocol = url.partition("://")[0] if "://" in url else "file"
    is_chain = "::" in url and protocol not in ("http", "https") and "://" in url
    if not is_chain and protocol not in registry and protocol not in available_protocols():
        raise ValueError(
            f"{redact(url)} starts with {protocol}://, which is no known kind of store; "
            "use s3://, gs://, az://, hf://, https:// or a local path"
        )
    if is_chain:
        return _locate_in_chain(url, config, options)
    options = options.pop(protocol, {}) | options  # fsspec's grouping by protocol
    if kind_of(protocol).may_hold_options(url):
        client = Catalog(Target(protocol, options), config).backend.target_class
        options = client._get_kwargs_from_urls(url) | options
    catalog = KeepingCatalog(Target(protocol, options), config)
    return catalog, catalog.backend.strip(url)


def _locate_in_chain(url: str, config: CacheConfig, options: dict[str, Any]) -> tuple[Catalog, str]:
    """Behind our prefix, fsspec takes the chain apart without opening any of it."""
    protocols = [link.partition("://")[0] for link in url.split("::")]
    grouped = {name: dict(options.pop(name)) for name in protocols if name in options}
    grouped[protocols[0]] = grouped.get(protocols[0], {}) | options
    fs, path = url_to_fs(f"millpond::{url}", config=config, **grouped)
    return fs._catalog, fs._strip(path)


def as_shown(url: str) -> str:
    """A URL that a user typed, as messages and the cache folder spell it."""
    url = redact(without_prefix(clean_url(url))).rstrip("/")
    if is_plain_local(url):
        return str(LocalFileSystem._strip_protocol(url))
    scheme, mark, rest = url.partition("://")
    return main_scheme(scheme) + mark + rest


def is_under(shown: str, pattern: str) -> bool:
    """Whether a URL as messages show it lies in the file, folder or glob that a user typed."""
    shown, pattern = as_shown(shown), as_shown(pattern)
    if shown.startswith("hf://") and "@" not in pattern:
        shown = re.sub("@[0-9a-f]+", "", shown, count=1)
    return shown == pattern or any(fnmatchcase(shown, it) for it in (pattern, f"{pattern}/*"))


def is_at(shown: str, url: str) -> bool:
    """Whether a URL as messages show it is the one that a user typed."""

    def plain(text: str) -> str:
        text = as_shown(text)
        return (
            re.sub(r"@main(?=/|$)|(@[0-9a-f]{7})[0-9a-f]{33}", r"\1", text, count=1)
            if text.startswith("hf://")
            else text
        )

    return plain(shown) == plain(url)
