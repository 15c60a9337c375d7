"""From the arguments of `open_dataset` to a catalog, in either numbering."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from ...cache._settings import CacheConfig
from ...fs._access import Store, open_store
from ._finding import Found, Request, find_shards
from ._formats import TOKENS, Kind, ShardOptions, parse_format
from ._shards import NUMBERING, RELEASED_NUMBERING, ChunkCatalog, IndexFile


class Opening(NamedTuple):
    """The catalog keeps it, since a state may need the shards found again by the other rules."""

    urls: list[str]
    format: str | None
    options: ShardOptions
    split: str | None
    has_labels: bool
    index_url: str | os.PathLike[str] | None
    config: CacheConfig
    storage_options: Mapping[str, Any] | None

    def open(self, numbering: int | None = None) -> tuple[ChunkCatalog, Found]:
        """By default in the index's numbering, or with no index in today's."""
        index = None
        if self.index_url is not None:
            store, path = self._locate(self.index_url)
            index = IndexFile(store.open(path))
        numbering = numbering or (index.numbering if index else NUMBERING)
        options = self.options._replace(as_released=numbering == RELEASED_NUMBERING)
        kind = Kind(None if options.dtype is None or options.dtype.kind == "U" else TOKENS, None)
        kind = kind if self.format is None else parse_format(self.format)
        layout_of = index.layout_of if index and index.numbering == numbering else lambda blob: None
        found = find_shards(
            Request(self.urls, self._locate, kind, options, self.split, self.has_labels, layout_of)
        )
        if index:
            index.give_to(found.shards, numbering=numbering)
        twin = partial(self._catalog, NUMBERING if options.as_released else RELEASED_NUMBERING)
        return ChunkCatalog(found.shards, found.names, numbering=numbering, open_twin=twin), found

    def _catalog(self, numbering: int) -> ChunkCatalog:
        return self.open(numbering)[0]

    def _locate(self, url: str | os.PathLike[str]) -> tuple[Store, str]:
        return open_store(url, config=self.config, storage_options=self.storage_options)
