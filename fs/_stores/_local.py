"""Mounted folders, such as a NAS, cached on the local disk."""

from collections.abc import Mapping
from typing import Any

from ._backend import Backend


class LocalBackend(Backend):
    def url(self, path: str) -> str:
        return f"file://{path}"

    def describe(self, path: str) -> str:
        return path

    def subject(self, path: str) -> str:
        return f"file://{path}".rstrip("/")

    def version_of(self, info: Mapping[str, Any]) -> str | None:
        # A `FileVersion`, as fsspec reports it and as version-1 cache folders spell it.
        return f"{info.get('ino')}-{info.get('mtime')}-{info.get('created')}"
