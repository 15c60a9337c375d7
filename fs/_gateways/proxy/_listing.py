"""The keys of a bucket that start with a prefix, across all that is shared of the bucket."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ..._stores import ObjectInfo
from .._tree import Tree, is_safe
from ._refusals import not_served
from ._shares import Share


class Row(NamedTuple):
    key: str
    file: tuple[Tree, str, ObjectInfo] | None  # None for a common prefix


def rows_of(shares: list[Share], bucket: str, prefix: str, delimiter: str) -> list[Row]:
    """In S3's order. Above a share, only the way to it shows."""
    wanted = f"{bucket}/{prefix}"
    near = [it for it in shares if it.place.startswith(wanted) or it.name_of(wanted) is not None]
    if not near:
        raise not_served()
    rows: dict[str, Row] = {}
    for share in near:
        for name, entry in _matches(share, wanted, deep=delimiter != "/"):
            place = f"{share.place}/{name}" if share.place and name else share.place or name
            key = place[len(bucket) + 1 :]
            if delimiter and (cut := key.find(delimiter, len(prefix))) >= 0:
                key = key[: cut + len(delimiter)]
                rows[key] = Row(key, None)
            elif entry.is_file and not share.leads_outside(name):
                rows[key] = Row(key, (share.tree, name, entry))
    return [rows[key] for key in sorted(rows)]


def _matches(share: Share, wanted: str, *, deep: bool) -> Iterator[tuple[str, ObjectInfo]]:
    """Names in the share's tree. Unless `deep`, a folder stands for all that is in it."""
    tree, is_above = share.tree, share.place.startswith(wanted)
    with suppress(FileNotFoundError, NotADirectoryError):
        if is_above and (entry := tree.file_or_folder("").entry).is_file:
            yield "", entry
            return
    folder, _, stem = ("" if is_above else share.name_of(wanted) or "").rpartition("/")
    base = folder and f"{folder}/"
    if (folder and not is_safe(folder)) or wanted.startswith(f"{share.place}//"):
        return
    if share.leads_outside(folder):
        raise not_served()
    with suppress(FileNotFoundError, NotADirectoryError):
        listed = tree.descendants(folder) if deep and not stem else tree.children(folder)
        found = {base + name: it for name, it in listed.items() if name.startswith(stem)}
        if not deep:
            yield from found.items()
            return
        # With a stem, only the folders that it matches are searched.
        inner = [name for name in found if stem and name.endswith("/")]
        searches = tree.catalog.concurrently(lambda name: tree.descendants(name[:-1]), inner)
        for name, below in zip(inner, searches, strict=True):
            found |= {name + rest: entry for rest, entry in below.items()}
        yield from ((name, entry) for name, entry in found.items() if entry.is_file)
