"""The inodes that the kernel holds. Each version of a file has its own, and so its own pages."""

import copy
import itertools
import threading
import time
from dataclasses import dataclass

from ..._objects import RemoteBlob
from ..._stores import FOLDER
from .._tree import Found, Tree, is_safe, modified_at
from ._messages import ROOT, Attributes


@dataclass(slots=True)
class Node:
    name: str  # within the tree
    found: Found
    attributes: Attributes
    key: object
    surveyed: RemoteBlob | None = None  # of a file whose store gives no version or no size
    lookups: int = 0  # that the kernel has not yet forgotten


class Nodes:
    def __init__(self, tree: Tree) -> None:
        self._tree, self._backend = tree, tree.catalog.backend
        self._lock = threading.Lock()  # guards the tables, and the nodes' counts
        self._numbers = itertools.count(ROOT + 1)
        self._only_name = self._name_if_file()
        top = Attributes(ROOT, False, 0, int(time.time()))
        self._by_number = {ROOT: Node("", Found(tree.root, FOLDER, 0), top, None)}
        self._by_key: dict[object, Node] = {}

    def _name_if_file(self) -> str | None:
        """A URL of one file is shown as a folder that holds it."""
        tree = self._tree
        try:
            is_file = tree.file_or_folder("").entry.is_file
        except FileNotFoundError:
            if tree.url.startswith(("http://", "https://")) and tree.url.endswith("/"):
                return None  # a web server may list nothing, yet answer for names
            raise
        return self._backend.split(tree.root)[1].partition("?")[0] if is_file else None

    def __getitem__(self, number: int) -> Node:
        return self._by_number[number]

    def look_up(self, folder: Node, child: str) -> Node:
        """The current version, within `max_staleness`. It lasts until the kernel forgets it."""
        name = "" if self._only_name else f"{folder.name}/{child}".lstrip("/")
        if not is_safe(child) or self._only_name not in (None, child):
            raise FileNotFoundError(child)
        found = self._tree.file_or_folder(name)
        entry = found.entry
        surveyed = self._tree.open(found) if entry.size is None and entry.is_file else None
        key = (name, entry.token or found.since, surveyed and surveyed.size)
        with self._lock:
            if not (node := self._by_key.get(key)):
                # With no time from the store, a new version must still look new to rsync or make.
                modified = max(0, int(modified_at(entry) or found.since or time.time()))
                size = surveyed.size if surveyed else entry.size or 0
                attributes = Attributes(next(self._numbers), entry.is_file, size, modified)
                node = self._by_key[key] = Node(name, found, attributes, key, surveyed)
                self._by_number[attributes.node] = node
            node.lookups += 1
        return node

    def forget(self, number: int, lookups: int) -> None:
        with self._lock:
            if number != ROOT and (node := self._by_number.get(number)):
                node.lookups -= lookups
                if node.lookups <= 0:
                    del self._by_number[number], self._by_key[node.key]

    def is_current(self, folder: Node) -> bool:
        return not folder.name or not self._tree.file_or_folder(folder.name).entry.is_file

    def children(self, folder: Node) -> dict[str, bool]:
        """Whether each is a file. Where a file and a folder share a name, as `look_up` decides."""
        if self._only_name:
            return {self._only_name: True}
        try:
            listed = self._tree.children(folder.name)
        except FileNotFoundError:
            if folder.name:
                raise
            return {}
        return {
            name.rstrip("/"): entry.is_file and not (entry.size == 0 and f"{name}/" in listed)
            for name, entry in sorted(listed.items(), key=lambda it: it[1].is_file)
            if "/" not in name.rstrip("/")
        }

    def open(self, node: Node) -> RemoteBlob:
        """Always the same bytes, whatever the store holds by now."""
        if node.found.entry.version is None and not node.surveyed:
            blob = self._tree.open(node.found)
            with self._lock:
                node.surveyed = node.surveyed or blob
        return copy.copy(node.surveyed) if node.surveyed else self._tree.open(node.found)
