"""The parts of a path on the Hub."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

_PATH = re.compile(
    r"(?:(?P<kind>model|dataset|space|kernel|bucket)s/)?(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/pr/\d+|refs/convert/[\w.-]+|[^/]+))?(?:/(?P<inner>.*))?"
)
_COMMIT = re.compile("[0-9a-f]{40}")


class Place(NamedTuple):
    kind: str
    repo: str
    revision: str
    inner: str

    @property
    def is_bucket(self) -> bool:
        """A bucket has no commits, and its files change in place."""
        return self.kind == "bucket"

    @property
    def is_at_commit(self) -> bool:
        return bool(_COMMIT.fullmatch(self.revision))

    @property
    def repo_path(self) -> str:
        return self.repo if self.kind == "model" else f"{self.kind}s/{self.repo}"

    @property
    def branch(self) -> str:
        return self.repo_path if self.is_bucket else f"{self.repo_path}@{self._escaped_revision}"

    @property
    def _escaped_revision(self) -> str:
        return quote(self.revision, safe="")

    @property
    def file_route(self) -> str:
        revision = "" if self.is_bucket else f"{self._escaped_revision}/"
        return f"{self.repo_path}/resolve/{revision}{quote(self.inner)}"

    @property
    def commit_route(self) -> str:
        return f"api/{self.kind}s/{self.repo}/revision/{self._escaped_revision}"

    def tree_route(self, *, recursive: bool) -> str:
        revision = "" if self.is_bucket else f"{self._escaped_revision}/"
        route = f"api/{self.kind}s/{self.repo}/tree/{revision}{quote(self.inner, safe='')}"
        expand = "" if self.is_bucket else "&expand=false"
        return f"{route.rstrip('/')}?recursive={str(recursive).lower()}{expand}"


def parse(path: str) -> Place | None:
    """None for what names no repository or bucket."""
    if not (match := _PATH.fullmatch(path)):
        return None
    revision = unquote(match["revision"] or "main")
    return Place(match["kind"] or "model", match["repo"], revision, match["inner"] or "")
