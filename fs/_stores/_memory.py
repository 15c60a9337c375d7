"""fsspec's memory filesystem."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, ClassVar

from fsspec import AbstractFileSystem

from ._backend import Backend, process_identity


class MemoryBackend(Backend):
    _edits: ClassVar[Counter[str]] = Counter()

    @property
    def deferring_target(self) -> AbstractFileSystem:
        """It heeds its own transaction and not `autocommit`, and other threads share the target."""
        twin = object.__new__(type(self.target))
        vars(twin).update(vars(self.target), _intrans=True)
        return twin

    def note_edit(self, path: str) -> None:
        self._edits[path] += 1

    def subject(self, path: str) -> str:
        files = id(getattr(self.target, "store", None))
        return f"memory://{process_identity()}-{files}/{path.strip('/')}".rstrip("/")

    def version_of(self, info: Mapping[str, Any]) -> str | None:
        return f"{info.get('created')}-{self._edits[info['name']]}"
