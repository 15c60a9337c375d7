"""Puts the replies about small objects into the cache, together."""

from collections.abc import Sequence

from ...cache._blocks import Arrival, Intake
from ...cache._records import Answer, Record
from .._stores import ObjectInfo
from .._stores.transport import WholeReply, missing_error
from ._catalog import Catalog
from ._errand import Errand, Gathered
from ._recall import ABSENT
from ._remote_blob import RemoteBlob
from ._remote_source import RemoteSource


def book(intake: Intake, arrived: Sequence[tuple[Errand, WholeReply]]) -> list[Gathered | None]:
    """Each errand's outcome. None for a reply that is out of the ordinary."""
    blocks, outcomes = list[Arrival](), list[Gathered | None]()
    answers: dict[Catalog, list[tuple[str, Record | None, Answer]]] = {}
    for errand, reply in arrived:
        catalog, path, blob, body = errand.catalog, errand.path, errand.blob, reply.body
        if reply.status in (200, 206):
            catalog.cache.stats.bytes_fetched += len(body)
        if reply.status == 404 and not blob:
            answer = Answer(None, ABSENT, asked_at=errand.asked_at)
            outcomes.append(missing_error(catalog.backend.describe(path)))
        elif blob and _is_all_of(blob, reply):
            blocks.append(Arrival(blob.source, body, errand.ticket, True, not errand.is_for_blob))
            outcomes.append(body)
            continue
        elif entry := _entry_in(errand, reply):
            answer = Answer(entry, entry.token, asked_at=errand.asked_at)
            blob = blob if blob and blob.entry.token == entry.token else None
            source = blob.source if blob else RemoteSource(catalog, path, entry, None)
            is_whole = len(body) == entry.size and bool(blob or not errand.is_for_blob)
            blocks.append(Arrival(source, body, errand.ticket, is_whole, not errand.is_for_blob))
            outcomes.append(body if is_whole else RemoteBlob(catalog, path, entry, None))
        else:
            outcomes.append(None)
            continue
        if not blob:
            answers.setdefault(catalog, []).append((path, errand.known, answer))
    for (errand, _), outcome in zip(arrived, outcomes, strict=True):
        if errand.is_for_blob and type(outcome) is bytes:
            errand.catalog.cache.stats.bytes_served += len(outcome)
    # Blocks first, since a record tells those who wait that its object is here.
    intake.store(blocks)
    for catalog, its_answers in answers.items():
        catalog.accept(its_answers)
    return outcomes


def _is_all_of(blob: RemoteBlob, reply: WholeReply) -> bool:
    """A short cut for the usual case, in stores whose versions are ETags."""
    headers, size = reply.headers, blob.size
    return (
        reply.status == 206
        and len(reply.body) == size
        and headers.get("ETag") == f'"{blob.entry.version}"'
        and headers.get("Content-Range") == f"bytes 0-{size - 1}/{size}"
        and "Content-Encoding" not in headers
    )


def _entry_in(errand: Errand, reply: WholeReply) -> ObjectInfo | None:
    """None unless the reply is exactly the first block of a version that it names."""
    if reply.status not in (200, 206):
        return None
    catalog, headers = errand.catalog, reply.headers
    entry = catalog.backend.info_from(errand.path, reply.status, headers)
    if not (entry and entry.is_file and entry.version and entry.size):
        return None
    length = min(entry.size, catalog.config_for(errand.path).block_size)
    is_start = reply.status == 200 or headers.get("Content-Range", "")[6:8] == "0-"
    is_plain = headers.get("Content-Encoding", "identity") == "identity"
    return entry if is_start and is_plain and len(reply.body) == length else None
