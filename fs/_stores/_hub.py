"""Repositories on the Hugging Face Hub, read at one commit."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, unquote

from cachetools import TTLCache

from ...cache._base import ForkSafeLock, on_first_use
from ._backend import Backend, Body, Listing
from ._info import FOLDER, ObjectInfo
from ._replies import body_of, range_header, refusal
from .transport import HiddenError, missing_error, public_url

if TYPE_CHECKING:
    from .transport import Reply, Transport

_PATH = re.compile(
    r"(?:(?P<kind>model|dataset|space|kernel|bucket)s/)?(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/pr/\d+|refs/convert/[\w.-]+|[^/]+))?(?:/(?P<inner>.*))?"
)
_COMMIT = re.compile("[0-9a-f]{40}")
_NEXT_PAGE = re.compile(r'<([^>]+)>;\s*rel="?next')
_LOCATION_SECONDS = 120  # how long a redirect to the file's signed address is reused


class _Place(NamedTuple):
    kind: str
    repo: str
    revision: str
    inner: str

    @property
    def repo_path(self) -> str:
        return self.repo if self.kind == "model" else f"{self.kind}s/{self.repo}"

    @property
    def branch(self) -> str:
        return f"{self.repo_path}@{quote(self.revision, safe='')}"


def _parse(path: str) -> _Place | None:
    """None for what is no repository, such as a bucket, which takes the general path."""
    match = _PATH.fullmatch(path)
    if not match or match["kind"] == "bucket":
        return None
    revision = unquote(match["revision"] or "main")
    return _Place(match["kind"] or "model", match["repo"], revision, match["inner"] or "")


class HubBackend(Backend):
    lists_versions = True

    def start_afresh(self) -> None:
        super().start_afresh()
        self._locations: TTLCache[str, str] = TTLCache(1024, _LOCATION_SECONDS)
        self._locations_lock = ForkSafeLock()

    @property
    def root_marker(self) -> str:
        return ""

    def strip(self, url: str) -> str:
        return url.removeprefix("hf://").rstrip("/")

    @on_first_use
    def _endpoint(self) -> str:
        endpoint = self.options.get("endpoint") or os.environ.get("HF_ENDPOINT")
        return (endpoint or "https://huggingface.co").rstrip("/")

    @on_first_use
    def root(self) -> str:
        return f"hf+{public_url(self._endpoint)}"

    def describe(self, path: str) -> str:
        return self.url(re.sub(r"@([0-9a-f]{7})[0-9a-f]{33}(?=/|$)", r"@\1", path, count=1))

    def subject(self, path: str) -> str:
        place = _parse(path)
        return super().subject(f"{place.branch}/{place.inner}" if place else path)

    def identity(self, path: str) -> str:
        """Without the commit, so that a file is not fetched again because another changed."""
        place = _parse(path)
        return super().subject(f"{place.repo_path}/{place.inner}" if place else path)

    def branch_of(self, path: str) -> str | None:
        place = _parse(path)
        return place.branch if place and not _COMMIT.fullmatch(place.revision) else None

    def at_commit(self, path: str, commit: str) -> str:
        place = _parse(path)
        assert place
        return f"{place.repo_path}@{commit}/{place.inner}".rstrip("/")

    def is_immutable(self, path: str) -> bool:
        return bool(_parse(path)) and not self.branch_of(path)

    @property
    def is_offline(self) -> bool:
        return os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "yes", "true")

    def version_of(self, info: Mapping[str, Any]) -> str | None:
        return info.get("blob_id") or info.get("xet_hash")

    def commit_of(self, branch: str) -> str:
        place = _parse(branch)
        assert place
        (page,) = self._pages(branch, place, f"revision/{quote(place.revision, safe='')}")
        return page["sha"]

    def _tree(self, path: str, place: _Place, *, recursive: bool) -> Listing:
        prefix = path.removesuffix(place.inner).rstrip("/")
        question = f"tree/{place.revision}/{quote(place.inner, safe='')}".rstrip("/")
        return {
            f"{prefix}/{item['path']}": self._entry_in_tree(item)
            for page in self._pages(
                path, place, f"{question}?recursive={str(recursive).lower()}&expand=false"
            )
            for item in page
        }

    def _entry_in_tree(self, item: Mapping[str, Any]) -> ObjectInfo:
        if item["type"] == "directory":
            return FOLDER
        lfs = (found := item.get("lfs")) and {"sha256": found["oid"], "size": found["size"]}
        return self.entry_of({"size": item["size"], "blob_id": item["oid"], "lfs": lfs})

    def _pages(self, path: str, place: _Place, question: str) -> Iterator[Any]:
        """Not through HfApi, whose listings have no timeout, and retry and log on their own."""
        from .transport import headers_for

        url = f"{self._endpoint}/api/{place.kind}s/{place.repo}/{question}"
        name, headers = self.describe(path), self._headers | {"Accept-Encoding": "gzip"}
        while url:
            sent = headers_for(url, headers, meant_for=self._endpoint)
            reply = self._transport.request("GET", url, sent, name=name, decode=True)
            if reply.status != 200:
                raise self._refusal(reply, path, place)
            try:
                page = json.loads(b"".join(iter(partial(reply.read, 2**20), b"")))
            except ValueError:
                raise OSError(f"{name}: the answer is not the Hub's; check HF_ENDPOINT") from None
            finally:
                reply.close()
            yield page
            following = _NEXT_PAGE.search(reply.headers.get("Link", ""))
            url = following and following[1]

    def _refusal(self, reply: "Reply", path: str, place: _Place) -> OSError:
        error = refusal(reply, self.describe(path))
        no_repository = reply.headers.get("X-Error-Code") in ("RepoNotFound", "RevisionNotFound")
        if isinstance(error, PermissionError) or (
            isinstance(error, FileNotFoundError) and (no_repository or not place.inner)
        ):  # the Hub answers alike for a repository that is absent and for one that is hidden
            return HiddenError(
                f"{self.describe(place.branch).removesuffix('@main')} was not found on the Hub; "
                "check its name and revision, and if it is private or gated, set HF_TOKEN"
            )
        return error

    def ls(self, path: str) -> Listing:
        if not (place := _parse(path)):
            return super().ls(self._require_repository(path))
        return self._tree(path, place, recursive=False)

    def find(self, path: str, maxdepth: int | None) -> Listing:
        if not (place := _parse(path)):
            return super().find(self._require_repository(path), maxdepth)
        found = self._tree(path, place, recursive=maxdepth != 1)
        deepest = path.count("/") + (maxdepth or 2**16)
        return {path: FOLDER} | {
            name: it for name, it in found.items() if name.count("/") <= deepest
        }

    def stat(self, path: str) -> ObjectInfo:
        if not (place := _parse(path)):
            return super().stat(self._require_repository(path))
        if not place.inner:
            return FOLDER
        if entry := self.ls(self.split(path)[0]).get(path):
            return entry
        raise missing_error(self.describe(path))

    def _require_repository(self, path: str) -> str:
        if not path.startswith("buckets/"):
            raise FileNotFoundError(f"hf://{path} names no repository; write hf://OWNER/NAME")
        return path

    @on_first_use
    def _transport(self) -> "Transport":
        from .transport import SILENCE_SECONDS, Transport

        return Transport(self.stats, silence=max(SILENCE_SECONDS, _download_timeout()))

    @on_first_use
    def _headers(self) -> dict[str, str]:
        from huggingface_hub.utils import build_hf_headers  # pyright: ignore[reportPrivateImportUsage]

        found = build_hf_headers(token=self.options.get("token"), library_name="millpond")
        return {name.title(): value for name, value in found.items()}

    def open(self, path: str, entry: ObjectInfo, start: int, stop: int | None) -> Body:
        from .transport import headers_for

        if not (place := _parse(path)):
            return super().open(path, entry, start, stop)
        url = f"{self._endpoint}/{place.repo_path}/resolve/{place.revision}/{quote(place.inner)}"
        headers, name = self._headers | range_header(entry, start, stop), self.describe(path)
        with self._locations_lock:
            location = self._locations.get(url)
        reply = None
        if location:  # spares a round trip, and the Hub's limit on resolving
            direct_headers = headers_for(location, headers, meant_for=url)
            reply = self._transport.request("GET", location, direct_headers, name=name)
            if reply.status >= 400:
                reply.close()
        if not reply or reply.status >= 400:
            reply = self._transport.request("GET", url, headers, name=name)
            if reply.status < 400 and reply.url != url:
                with self._locations_lock:
                    self._locations[url] = reply.url
        if reply.status in (401, 403):
            reply.close()
            raise PermissionError(f"{name} is gated or private; request access and set HF_TOKEN")
        return body_of(reply, name, entry, start, stop, same=True)  # the commit pins it


def _download_timeout() -> float:
    from huggingface_hub import constants

    return constants.HF_HUB_DOWNLOAD_TIMEOUT
