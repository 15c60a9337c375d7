"""One small object on its way, from the wish for it to its outcome."""

from typing import NamedTuple

from ...cache._base import Task
from ...cache._blocks import Ticket
from ...cache._records import Record
from .._stores.transport import WholeReply
from ._catalog import Catalog
from ._remote_blob import RemoteBlob

Gathered = bytes | RemoteBlob | OSError

_NO_TICKET = Ticket()


class Errand(Task[Gathered | None]):
    """Ends with the object's bytes, a blob if it has more blocks, its absence, or None."""

    ticket, asked_at, refused_at = _NO_TICKET, 0.0, 0.0
    # Its bytes are of `blob` and no other version. They are read once, so memory keeps none.
    is_for_blob = False

    def __init__(
        self, catalog: Catalog, path: str, known: Record | None, blob: RemoteBlob | None = None
    ) -> None:
        """`blob` is given if `known` is fresh."""
        super().__init__()
        self.catalog, self.path, self.known, self.blob = catalog, path, known, blob
        self.subject = catalog.backend.subject(path)
        self.store = blob.source.store if blob else catalog.store_of(path)


class Attempt(NamedTuple):
    """What became of an errand's request."""

    errand: Errand
    reply: WholeReply | None = None
    has_failed: bool = False  # as opposed to not having been sent
    bug: BaseException | None = None
