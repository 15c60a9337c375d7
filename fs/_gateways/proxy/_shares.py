"""The prefixes that are served, and the bucket and keys under which each appears."""

import os
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from .._tree import Tree, is_safe
from ._refusals import bad_request, not_served


class Share(NamedTuple):
    place: str  # "bucket" or "bucket/key"; "" for a whole store
    tree: Tree

    def name_of(self, place: str) -> str | None:
        """The name within the tree, or None for a place that is not in it."""
        if not self.place:
            return place
        is_inside = f"{place}/".startswith(f"{self.place}/")
        return place[len(self.place) + 1 :] if is_inside else None

    def leads_outside(self, name: str) -> bool:
        """Whether a symbolic link in a local folder does."""
        if not self.tree.url.startswith("/"):
            return False
        root = os.path.realpath(self.tree.root)
        return os.path.commonpath([root, os.path.realpath(self.tree.path(name))]) != root


def place_of(tree: Tree) -> str:
    """A web server's paths are kept. A folder's own name is its bucket."""
    if tree.url.startswith(("http://", "https://")):
        return unquote(urlsplit(tree.url).path).strip("/")
    if tree.root.startswith("/"):
        return tree.root.rstrip("/").rpartition("/")[2]
    return tree.root.strip("/")


def shares_of(trees: list[Tree]) -> list[Share]:
    """Without those that another covers."""
    shares: list[Share] = []
    for new in sorted((Share(place_of(tree), tree) for tree in trees), key=lambda it: it.place):
        if new.place.partition("/")[0] == "hf" or (new.place and not is_safe(new.place)):
            raise ValueError(
                f"{new.tree.url} cannot be served at /{new.place}; name a folder inside or above it"
            )
        over = next((it for it in shares if it.name_of(new.place) is not None), None)
        if not over:
            shares.append(new)
        elif _address(over, over.name_of(new.place) or "") != _address(new, ""):
            raise ValueError(
                f"{over.tree.url} and {new.tree.url} would both be served at /{new.place}; "
                "give each a proxy of its own"
            )
    return shares


def _address(share: Share, name: str) -> str:
    return share.tree.catalog.backend.describe(share.tree.path(name)).rstrip("/")


def find_share(shares: list[Share], place: str) -> tuple[Tree, str]:
    require_safe(place)
    for share in shares:
        if (name := share.name_of(place)) is not None and not share.leads_outside(name):
            return share.tree, name
    raise not_served()


def require_safe(name: str) -> None:
    if not is_safe(name):
        raise bad_request(
            "A path may not hold an empty part, a dot part or a version; spell it out."
        )
