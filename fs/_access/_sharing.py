"""Handing an open object and its blocks to another host, which then need not ask the store."""

from typing import NamedTuple

from .._objects import Blob, RemoteBlob, Survey
from .._stores import ObjectInfo
from ._store import Store, _CachedStore


class Ticket(NamedTuple):
    """One version of one object, without the settings and keys by which a process reaches it."""

    path: str
    identity: str
    block_size: int
    entry: ObjectInfo
    survey: Survey | None
    supports_ranges: bool

    @classmethod
    def of(cls, blob: Blob) -> "Ticket":
        assert isinstance(blob, RemoteBlob)
        survey, supports_ranges = blob.source.survey, blob.source.supports_ranges
        return cls(blob.path, blob.identity, blob.block_size, blob.entry, survey, supports_ranges)

    def redeem(self, store: Store) -> RemoteBlob:
        """The same version through this process's store. It costs no request."""
        assert isinstance(store, _CachedStore)
        blob = RemoteBlob(store._catalog, self.path, self.entry, self.survey)
        if blob.identity != self.identity:
            raise ValueError(
                f"{blob.url} leads to different stores on different ranks; "
                "give them all the same endpoint"
            )
        if blob.block_size != self.block_size:
            raise ValueError(
                f"block_size is {blob.block_size:,} here and {self.block_size:,} on rank 0; "
                "give all ranks the same"
            )
        blob.source.supports_ranges = self.supports_ranges
        return blob


def accept_block(blob: RemoteBlob, index: int, block: bytes) -> None:
    """Cache a block that another process fetched. Others with this folder may be doing so too."""
    blob.cache.tiers.accept(blob.source, index, block)
