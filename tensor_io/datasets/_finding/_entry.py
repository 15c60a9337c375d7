"""A file that a search has found."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from ....fs._access import Store


class Entry(NamedTuple):
    store: Store
    path: str
    below: str  # its path below the folder that was searched
    origin: Literal["name", "glob", "folder"]
    fields: Mapping[str, Any] | None = None  # its partition's values, if a table's log gives them

    @property
    def name(self) -> str:
        return self.below.rpartition("/")[2]

    @property
    def folders(self) -> list[str]:
        return self.below.split("/")[:-1]

    @property
    def url(self) -> str:
        return self.store.describe(self.path)
