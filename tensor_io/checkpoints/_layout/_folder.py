"""The files beside a checkpoint's first, for formats whose files name further files."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from ....fs._objects import Blob


class MissingFileError(FileNotFoundError):
    """A file that an index or a listing calls for is gone, perhaps removed by a newer save."""


@dataclass(frozen=True, slots=True)
class Folder:
    """Each call is one round of requests. No name can lead outside the folder."""

    # Given names, and whether a missing one is an error.
    look_up: Callable[[Collection[str], bool], Mapping[str, Blob]]
    variant: str | None = None  # of the weights, such as "fp16"
    prefix: str = ""
    used: dict[str, Blob] = field(default_factory=dict)  # the files that make up the checkpoint

    def existing(self, names: Collection[str]) -> set[str]:
        found = self.look_up([self.prefix + name for name in names], False)
        return {name for name in names if self.prefix + name in found}

    def open(self, names: Collection[str]) -> dict[str, Blob]:
        paths = {name: self.prefix + name for name in names}
        if unopened := [path for path in paths.values() if path not in self.used]:
            self.used.update(self.look_up(unopened, True))
        return {name: self.used[path] for name, path in paths.items()}

    def open_existing(self, names: Collection[str]) -> dict[str, Blob]:
        return self.open(sorted(self.existing(names)))

    def inside(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}/")
