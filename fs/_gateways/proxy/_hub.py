"""The part of the Hugging Face Hub's API that downloading needs."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from aiohttp import web

from ..._objects import Catalog
from ..._stores import ObjectInfo
from ..._stores.transport import HiddenError
from .._tree import Tree
from ._downloads import Reply, download
from ._refusals import Refusal, no_such_file, not_served
from ._shares import require_safe

_KINDS = "models|datasets|spaces|kernels"
_NAME = r"\w[\w.-]*"
_REPO = rf"(?P<repo>(?!(?:{_KINDS}|buckets)/){_NAME}/{_NAME})"
_REVISION = r"(?P<revision>refs/pr/\d+|refs/convert/[\w.-]+|[^/]+)"
_ROUTES = [
    rf"api/(?P<kind>{_KINDS})/{_REPO}(?:/(?P<verb>revision|tree|paths-info)/{_REVISION}"
    r"(?:/(?P<inner>.*))?)?",
    rf"api/(?P<kind>{_KINDS})/{_REPO}/(?P<verb>refs)",
    rf"(?:(?P<kind>{_KINDS})/)?{_REPO}/(?P<verb>resolve)/{_REVISION}/(?P<inner>.+)",
]
_PREFIX = re.compile(
    rf"(?:(?P<kind>{_KINDS})(?:/|$))?(?:(?P<owner>(?!buckets\b){_NAME})(?:/(?P<name>{_NAME})"
    rf"(?:@{_REVISION})?(?:/(?P<inner>.+))?)?)?",
    re.ASCII,
)
_LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:{sha256}\nsize {size}\n"


class HubPrefix(NamedTuple):
    """Each part that is None stands for any."""

    kind: str | None
    owner: str | None
    name: str | None
    revision: str | None
    inner: str | None

    @classmethod
    def of(cls, path: str) -> "HubPrefix":
        if not (match := _PREFIX.fullmatch(path)):
            raise ValueError(
                f"hf://{path} is no owner or repository; write hf://OWNER or hf://OWNER/NAME"
            )
        kind = match["kind"] or (match["owner"] and "models")
        revision = match["revision"] and unquote(match["revision"])
        return cls(kind, match["owner"], match["name"], revision, match["inner"])

    def covers(self, kind: str, repo: str) -> bool:
        pairs = zip((self.kind, self.owner, self.name), (kind, *repo.split("/")), strict=True)
        return all(ours in (None, asked) for ours, asked in pairs)


class _Commit(NamedTuple):
    """A repository at one commit, and the folders of it that are served."""

    repo: str
    sha: str
    tree: Tree
    folders: list[str | None]

    def serves(self, name: str) -> bool:
        return any(not it or f"{name}/".startswith(f"{it}/") for it in self.folders)

    def shows(self, name: str) -> bool:
        """Also the folders on the way to what is served."""
        return self.serves(name) or any(f"{it}/".startswith(f"{name}/") for it in self.folders)


class HubApi:
    def __init__(self, catalog: Catalog, prefixes: list[HubPrefix]) -> None:
        self._catalog, self._prefixes = catalog, prefixes
        # Where a named revision has pointed. Clients go on by commit, even after it has moved.
        self._commits_served: set[tuple[HubPrefix, str]] = set()

    def answer(self, request: web.BaseRequest, route: str, paths: list[str]) -> Reply:
        """`route` is what follows /hf/, still encoded. `paths` come from a posted form."""
        matches = (re.fullmatch(pattern, route, re.ASCII) for pattern in _ROUTES)
        if not (match := next(filter(None, matches), None)):
            message = "The proxy only lists and downloads repositories, named as OWNER/NAME."
            raise Refusal(404, "NotImplemented", message)
        asked = {name: unquote(value) for name, value in match.groupdict().items() if value}
        verb, inner = asked.get("verb"), asked.get("inner", "").removesuffix("/")
        revision = asked.get("revision", "main")
        for name in filter(None, (revision, inner, *paths)):
            require_safe(name)
        commit = self._commit(asked.get("kind", "models"), asked["repo"], revision)
        if verb == "resolve":
            return self._file(request, commit, inner, is_fixed=revision == commit.sha)
        if verb == "tree":
            is_deep = request.query.get("recursive", "").lower() in ("true", "1")
            return web.json_response(_tree(commit, inner, is_deep=is_deep))
        if verb == "paths-info":
            return web.json_response(list(_items_at(commit, paths)))
        if verb == "refs":
            main = {"name": "main", "ref": "refs/heads/main", "targetCommit": commit.sha}
            return web.json_response({"branches": [main], "converts": [], "tags": []})
        return web.json_response(_summary(commit))

    def _commit(self, kind: str, repo: str, revision: str) -> _Commit:
        repo_path = repo if kind == "models" else f"{kind}/{repo}"

        def pinned(revision: str) -> str:
            return self._catalog.pin(f"{repo_path}@{quote(revision, safe='')}")

        try:
            prefixes = [it for it in self._prefixes if it.covers(kind, repo)]
            prefixes = [it for it in prefixes if self._allows(it, revision, pinned)]
            if not prefixes:
                raise not_served()
            root = pinned(revision)
            self._catalog.ls(root)  # since a commit that is spelled out has not been looked up
        except HiddenError:
            message = "No such repository or revision, or the proxy's own HF_TOKEN cannot see it."
            raise Refusal(404, "NoSuchBucket", message) from None
        sha = root.rpartition("@")[2]
        self._commits_served.update((it, sha) for it in prefixes if it.revision)
        return _Commit(repo, sha, Tree(self._catalog, root), [it.inner for it in prefixes])

    def _allows(self, prefix: HubPrefix, revision: str, pinned: Callable[[str], str]) -> bool:
        if not prefix.revision or prefix.revision == revision:
            return True
        is_served = (prefix, revision) in self._commits_served
        return is_served or pinned(prefix.revision).endswith(f"@{revision}")

    def _file(
        self, request: web.BaseRequest, commit: _Commit, name: str, *, is_fixed: bool
    ) -> Reply:
        headers = {"X-Repo-Commit": commit.sha}
        # Absent rather than forbidden: loaders try optional files, and stop at a refusal.
        if not commit.serves(name):
            raise no_such_file()
        if not (found := commit.tree.file(name)):
            raise no_such_file(headers)  # with which the client remembers it
        blob = commit.tree.open(found)
        etag = (found.entry.fields.get("lfs") or {}).get("sha256") or blob.version
        headers |= {"X-Linked-Etag": f'"{etag}"', "X-Linked-Size": str(blob.size)}
        if request.method == "HEAD" and not is_fixed:
            # The client downloads, and resumes, from where this leads. A branch could move.
            repo_path = commit.tree.root.partition("@")[0]
            headers["Location"] = f"/hf/{repo_path}/resolve/{commit.sha}/{quote(name)}"
            return web.Response(status=307, headers=headers)
        return download(request, blob, etag, headers)


def _summary(commit: _Commit) -> dict[str, Any]:
    items = _tree(commit, "", is_deep=True)
    files = [{"rfilename": it["path"], "size": it["size"]} for it in items if it["type"] == "file"]
    owner = commit.repo.partition("/")[0]
    return {"id": commit.repo, "author": owner, "sha": commit.sha, "tags": [], "siblings": files}


def _tree(commit: _Commit, folder: str, *, is_deep: bool) -> list[dict[str, Any]]:
    if folder and not commit.shows(folder):
        raise no_such_file()
    listed = commit.tree.descendants(folder) if is_deep else commit.tree.children(folder)
    if folder and not listed:
        raise no_such_file()
    named = {f"{folder}/{name}".strip("/"): entry for name, entry in listed.items()}
    return [_item(name, entry) for name, entry in named.items() if commit.shows(name)]


def _items_at(commit: _Commit, names: list[str]) -> Iterable[dict[str, Any]]:
    for name in filter(commit.shows, filter(None, names)):
        with suppress(FileNotFoundError):
            yield _item(name, commit.tree.file_or_folder(name).entry)


def _item(name: str, entry: ObjectInfo) -> dict[str, Any]:
    kind = "file" if entry.is_file else "directory"
    item = {"type": kind, "oid": entry.version or "0" * 40, "size": entry.size, "path": name}
    if lfs := entry.fields.get("lfs"):
        pointer_bytes = len(_LFS_POINTER.format(**lfs))
        item["lfs"] = {"oid": lfs["sha256"], "size": lfs["size"], "pointerSize": pointer_bytes}
    return item
