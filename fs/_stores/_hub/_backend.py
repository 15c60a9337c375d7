"""Repositories, read at one commit, and buckets, read by the hash of each file."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urljoin, urlsplit

from ....cache._base import on_first_use
from ....cache._counting import CacheStats
from .._backend import Body, Listing, Request, Target
from .._direct import DirectBackend
from .._info import FOLDER, ObjectInfo
from .._refusals import Refusal
from .._replies import MalformedError, parse_json, range_header, read_page
from ..transport import HiddenError, changed_error, missing_error, public_url, with_retries
from ._addresses import Addresses, File
from ._places import Place, parse

if TYPE_CHECKING:
    from ..transport import Transport

_NEXT_PAGE = re.compile(r'<([^>]+)>;\s*rel="?next')
_MAX_REDIRECTS = 5
_TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_OIDC_RESOURCE")


class HubBackend(DirectBackend):
    lists_versions = True

    def __init__(self, spec: Target, stats: CacheStats) -> None:
        super().__init__(spec, stats)
        self._addresses = Addresses()
        self._login: dict[str, str] | None = None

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
        place = parse(path)
        return super().subject(f"{place.branch}/{place.inner}" if place else path)

    def identity(self, path: str) -> str:
        """Without the commit, so that a file is not fetched again because another changed."""
        place = parse(path)
        return super().subject(f"{place.repo_path}/{place.inner}" if place else path)

    def is_top(self, path: str) -> bool:
        place = parse(path)
        return bool(place and not place.inner)

    def branch_of(self, path: str) -> str | None:
        place = parse(path)
        return place.branch if place and not (place.is_bucket or place.is_at_commit) else None

    def at_commit(self, path: str, commit: str) -> str:
        place = _place_of(path)
        return f"{place.repo_path}@{commit}/{place.inner}".rstrip("/")

    def at_version(self, path: str, keyword: str, version: object) -> str | None:
        place = parse(path)
        if not (keyword == "revision" and version and place) or place.is_bucket:
            return None
        if path != f"{place.repo_path}/{place.inner}":  # it names a revision of its own
            return None
        return f"{place._replace(revision=str(version)).branch}/{place.inner}"

    def is_immutable(self, path: str) -> bool:
        place = parse(path)
        return bool(place and place.is_at_commit and not place.is_bucket)

    @property
    def is_offline(self) -> bool:
        return os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "yes", "true")

    def version_of(self, info: Mapping[str, Any]) -> str | None:
        return info.get("blob_id") or info.get("xet_hash")

    # Requests.

    def _request(self, method: str, url: str, headers: Mapping[str, str], path: str) -> Request:
        from ..transport import headers_for

        if self._login is None:
            self._login = self._read_login() if _may_have_token(self.options.get("token")) else {}
        sent = headers_for(url, {**self._login, **headers}, meant_for=self._endpoint)
        return Request(method, url, sent, self._transport, self.describe(path))

    def _read_login(self) -> dict[str, str]:
        from huggingface_hub.utils import build_hf_headers  # pyright: ignore[reportPrivateImportUsage]

        found = build_hf_headers(token=self.options.get("token"), library_name="millpond")
        return {name.title(): value for name, value in found.items()}

    @on_first_use
    def _transport(self) -> "Transport":
        from huggingface_hub import constants

        from ..transport import SILENCE_SECONDS, Transport

        silence = max(SILENCE_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT)
        return Transport(
            self.stats, silence=silence, midway_silence=SILENCE_SECONDS, all_proxy=True
        )

    def learn_from(self, path: str, request: Request, refusal: Refusal, *, asked_at: float) -> bool:
        if refusal.status not in (401, 403, 404) or not request.url.startswith(self._endpoint):
            return False
        self._login = login = self._read_login()  # the user may have logged in meanwhile
        return login.get("Authorization") != request.headers.get("Authorization")

    # Questions. Not through HfApi, whose listings have no timeout, and retry and log on their own.

    def commit_of(self, branch: str) -> str:
        match next(self._pages(branch, _place_of(branch).commit_route)):
            case {"sha": str(commit)} if re.fullmatch("[0-9a-f]{40}", commit):
                return commit
        raise self._not_the_hub(branch)

    def ls(self, path: str) -> Listing:
        return self._tree(path, recursive=False)

    def find(self, path: str, maxdepth: int | None) -> Listing:
        found = self._tree(path, recursive=maxdepth != 1)
        deepest = path.count("/") + (maxdepth or 2**16)
        return {path: FOLDER} | {
            name: it for name, it in found.items() if name.count("/") <= deepest
        }

    def stat(self, path: str) -> ObjectInfo:
        place = _place_of(path)
        if place.is_bucket:  # which lists by prefix, so there is no need of all the neighbours
            for name, entry in self._rows(path, recursive=False):
                if name == path:
                    return entry
                if name.startswith(f"{path}/"):
                    return FOLDER
        if not place.inner:
            return FOLDER
        if not place.is_bucket and (entry := self.ls(self.split(path)[0]).get(path)):
            return entry
        raise missing_error(self.describe(path))

    def _tree(self, path: str, *, recursive: bool) -> Listing:
        place, rows = _place_of(path), dict(self._rows(path, recursive=recursive))
        if not place.is_bucket:
            return rows
        found = {name: it for name, it in rows.items() if name.startswith(f"{path}/")}
        if not found and path in rows:
            if rows[path].is_file:
                return {path: rows[path]}
            found = dict(self._rows(f"{path}/", recursive=recursive))
        if not found and place.inner:
            raise missing_error(self.describe(path))
        for name in list(found):  # a bucket's folders are only prefixes
            while len(name := name.rpartition("/")[0]) > len(path) and name not in found:
                found[name] = FOLDER
        return found

    def _rows(self, path: str, *, recursive: bool) -> Iterator[tuple[str, ObjectInfo]]:
        place = _place_of(path)
        prefix = path.removesuffix(place.inner).rstrip("/")
        for page in self._pages(path, place.tree_route(recursive=recursive)):
            for item in page if isinstance(page, list) else [None]:
                match item:
                    case {"type": "directory", "path": str(name)}:
                        yield f"{prefix}/{name.rstrip('/')}", FOLDER
                    case {"path": str(name), "size": int()}:
                        yield f"{prefix}/{name}", self._entry_in_tree(item)
                    case _:
                        raise self._not_the_hub(path)

    def _entry_in_tree(self, item: Mapping[str, Any]) -> ObjectInfo:
        info = {"size": item["size"]}
        if "oid" in item:
            lfs = (found := item.get("lfs")) and {"sha256": found["oid"], "size": found["size"]}
            return self.entry_of(info | {"blob_id": item["oid"], "lfs": lfs})
        with suppress(KeyError, TypeError, ValueError):
            info["mtime"] = datetime.fromisoformat(item["mtime"])
        return self.entry_of(info | {"xet_hash": item.get("xetHash")})

    def _pages(self, path: str, route: str) -> Iterator[Any]:
        """A page that fails is asked for again, so a long listing need not start over."""
        url = f"{self._endpoint}/{route}"
        while url:
            page, following = with_retries(partial(self._page, path, url), self.stats)
            yield page
            if following == url:
                raise OSError(f"{self.describe(path)}: the Hub repeats a page of its listing")
            url = following

    def _page(self, path: str, url: str) -> tuple[Any, str | None]:
        def describe() -> Request:
            packed = {"Accept-Encoding": "gzip"}
            return self._request("GET", url, packed, path)._replace(decode=True)

        answer = self.ask(path, describe)
        if isinstance(answer, Refusal):
            raise self._listing_error(path, answer)
        try:
            page = parse_json(read_page(answer, self.describe(path)))
        except MalformedError:
            raise self._not_the_hub(path) from None
        following = _NEXT_PAGE.search(answer.headers.get("Link", ""))
        return page, following and urljoin(url, following[1])

    def _not_the_hub(self, path: str) -> OSError:
        return OSError(f"{self.describe(path)}: the answer is not the Hub's; check HF_ENDPOINT")

    def _listing_error(self, path: str, refusal: Refusal) -> OSError:
        place, error = _place_of(path), refusal.error(self.describe(path))
        no_repository = refusal.code in ("RepoNotFound", "RevisionNotFound", "BucketNotFound")
        if isinstance(error, PermissionError) or (
            isinstance(error, FileNotFoundError) and (no_repository or not place.inner)
        ):  # the Hub answers alike for a repository that is absent and for one that is hidden
            said = f" ({refusal.message.rstrip('.')})" if refusal.message else ""
            return HiddenError(
                f"{self.describe(place.branch).removesuffix('@main')} was not found on the Hub"
                f"{said}; check its name and revision, and if it is private or gated, set HF_TOKEN"
            )
        return error

    # Bytes.

    def error_for(self, path: str, refusal: Refusal) -> OSError:
        if not refusal.is_denial:
            return super().error_for(path, refusal)
        said = f" ({refusal.cause})" if refusal.cause else ""
        return PermissionError(
            f"{self.describe(path)} is gated or private{said}; request access and set HF_TOKEN"
        )

    def _file(self, path: str, entry: ObjectInfo) -> File:
        return f"{self._endpoint}/{_place_of(path).file_route}", entry.version

    def get_request(
        self, path: str, entry: ObjectInfo | None, start: int, stop: int | None
    ) -> Request | None:
        if not entry or not self.is_immutable(path):
            return None  # a reply does not name its blob, so only a commit can pin it
        file = self._file(path, entry)
        url = self._addresses.get(file) or file[0]
        return self._request("GET", url, range_header(entry, start, stop), path)

    def is_same(self, path: str, entry: ObjectInfo, headers: Mapping[str, str]) -> bool | None:
        if not _place_of(path).is_bucket:
            return True  # the commit pins it
        tag = headers.get("ETag", "")
        is_known = tag.strip('"') == entry.version or tag == self._addresses.tag_of(
            self._file(path, entry)
        )
        return is_known or None

    def open(self, path: str, entry: ObjectInfo, start: int, stop: int | None) -> Body:
        file, headers = self._file(path, entry), range_header(entry, start, stop)
        url = self._addresses.get(file)
        if headers and not url:  # an address that is signed for a Range serves that range alone
            url = self._addresses.find(file, partial(self._locate, path, file[0]))
        answer = self.ask(path, partial(self._request, "GET", url or file[0], headers, path))
        if isinstance(answer, Refusal) and not answer.is_passing and url and url != file[0]:
            self._addresses.forget(file, url)  # it may have expired
            answer = self.ask(path, partial(self._request, "GET", file[0], headers, path))
        reply = self.reply_of_version(path, answer)
        body = self.body_from(path, entry, start, stop, reply)
        if body.pinned or not (tag := reply.headers.get("ETag", "")).startswith('"'):
            return body
        # One question ties the ETag to the version, and spares one for each later reply.
        with ExitStack() as on_failure:
            on_failure.callback(body.close)
            if self._current_token(path) != entry.token:
                raise changed_error(self.describe(path))
            on_failure.pop_all()
        self._addresses.vouch(file, tag)
        return body._replace(pinned=True)

    def _current_token(self, path: str) -> str | None:
        with suppress(FileNotFoundError):
            return self.stat(path).token
        return None

    def _locate(self, path: str, start: str) -> str:
        """Follows the Hub's redirects to where they leave it."""
        url = start
        for _ in range(_MAX_REDIRECTS):
            answer = self.ask(path, partial(self._peek, url, path))
            if not isinstance(answer, Refusal):
                answer.close()
                return url
            if answer.is_passing and answer.status != 501:
                raise self.error_for(path, answer)
            if answer.status in (401, 403) and answer.code:
                raise self.error_for(path, answer)
            if answer.status >= 400 or "Location" not in answer.headers:
                break  # a GET may fare better
            url = urljoin(url, answer.headers["Location"])
            if urlsplit(url).netloc != urlsplit(start).netloc:
                return url
        return start

    def _peek(self, url: str, path: str) -> Request:
        return self._request("HEAD", url, {}, path)._replace(follow=False)


def _may_have_token(given: object) -> bool:
    """If not, the Hub's client, which is slow to import, is asked only after a refusal."""
    from huggingface_hub import constants

    if given is not None:
        return given is not False
    has_variable = any(map(os.environ.get, _TOKEN_VARIABLES))
    return has_variable or os.path.exists(constants.HF_TOKEN_PATH) or "google.colab" in sys.modules


def _place_of(path: str) -> Place:
    if not (place := parse(path)):
        raise FileNotFoundError(f"hf://{path} names no repository; write hf://OWNER/NAME")
    return place
