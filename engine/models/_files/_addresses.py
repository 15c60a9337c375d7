"""The ways in which people name a model on the Hub."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import parse_qs, unquote

from ....fs._access import Store
from ....tensor_io.checkpoints._formats import CHECKPOINT_SUFFIXES, NumberedShard
from ....tensor_io.checkpoints._layout import first_few
from ....tensor_io.checkpoints._opening import SeveralCheckpointsError

_MAX_TAGS_SHOWN = 40
_NAME = r"\w[\w.-]*"
_PAGE = re.compile(
    rf"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/(?P<repository>{_NAME}/{_NAME})"
    r"(?:/(?:tree|blob)/(?P<revision>refs/pr/\d+|[^/?#]+)(?P<inner>/[^?#]*)?|(?P<tag>:[\w.-]+)|/)?"
    r"(?:\?(?P<query>[^#]*))?(?:#.*)?",
    re.IGNORECASE,
)
_TAGGED = re.compile(
    rf"(?P<repository>hf://{_NAME}/{_NAME})(?P<before>@[^:]+)?:(?P<tag>[\w.-]+)(?P<after>@.+)?",
    re.IGNORECASE,
)
_BARE = re.compile(rf"{_NAME}/{_NAME}(:[\w.-]+)?")
# Repositories keep these beside a model: its vision tower, a draft model, and a quantizer's notes.
_NOT_MODELS = re.compile(r"mmproj|imatrix|^mtp-", re.IGNORECASE)


def model_url(url: str | os.PathLike[str]) -> str:
    """The hf:// URL for the address of a page on the Hub. Anything else stays as it is."""
    text = os.fspath(url)
    if not (page := _PAGE.fullmatch(text.strip())) or os.path.exists(text):
        return text
    shown = parse_qs(page["query"] or "").get("show_file_info")
    inner = f"/{shown[0]}" if shown else unquote(page["inner"] or "").rstrip("/")
    revision = f"@{page['revision']}" if page["revision"] else ""
    return f"hf://{page['repository']}{revision}{page['tag'] or inner}"


def split_tag(url: str) -> tuple[str, str | None]:
    """hf://org/name:Q4_K_M as the repository's URL, and the quantization."""
    if not (found := _TAGGED.fullmatch(url.strip())):
        return url, None
    return found["repository"] + (found["before"] or found["after"] or ""), found["tag"]


def choose_file(store: Store, folder: str, tag: str) -> str:
    """The GGUF file, or the first part of the split one, whose name has the tag."""
    names = _gguf_names(store, folder)
    has_tag = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?![a-z0-9_])", re.IGNORECASE).search
    # Q4_K_M is also in "UD-Q4_K_M" or in a folder's name, so the shortest name wins if it ends so.
    matches = sorted(filter(has_tag, names), key=lambda name: len(_stem(name)))
    exact = [name for name in matches if _stem(name).lower().endswith(tag.lower())] or matches
    stems = [_stem(name).lower().removesuffix(tag.lower()) for name in exact]
    if exact and all(stem.startswith(stems[0]) for stem in stems):
        return store.join(folder, exact[0])
    url = store.describe(folder)
    if exact:
        raise ValueError(f"{url} has {tag} in several files ({first_few(exact)}); name one of them")
    if not names:
        raise FileNotFoundError(f"{url} holds no GGUF file; leave out :{tag} to run its weights")
    raise FileNotFoundError(f"{url} has no GGUF file for {tag}; it has {', '.join(_tags(names))}")


@contextmanager
def offering_tags(store: Store, path: str) -> Iterator[None]:
    """Where a repository has several GGUF files and none was chosen, the error says how to."""
    try:
        yield
    except SeveralCheckpointsError as error:
        if not store.is_top(path) or not (tags := _tags(_gguf_names(store, path))):
            raise
        raise ValueError(
            f"{store.describe(path)} has several GGUF files; choose one of {', '.join(tags)} by "
            f"ending its hf:// URL with, for example, :{tags[0]}"
        ) from error


def require_no_bare_name(url: str) -> None:
    """Guessing would turn a mistyped path into a download, so this only points the way."""
    is_name = _BARE.fullmatch(url) and not url.lower().endswith(CHECKPOINT_SUFFIXES)
    if is_name and not any(os.path.lexists(url + each) for each in ("", ".index.json", ".index")):
        raise FileNotFoundError(
            f"{url} does not exist here; for the model of that name on the Hub, write hf://{url}"
        )


def _gguf_names(store: Store, folder: str) -> list[str]:
    """Whole files, and then the first parts of split ones."""
    found = {}
    for path in store.fs.find(folder):
        name = path.removeprefix(f"{folder}/")
        file = name.rpartition("/")[2]
        shard = NumberedShard.parse(file)
        is_model = file.lower().endswith(".gguf") and not _NOT_MODELS.search(file)
        if is_model and (not shard or shard.number == 1):
            found[name] = bool(shard)
    return sorted(found, key=lambda name: (found[name], name))


def _tags(names: list[str]) -> list[str]:
    return sorted({re.split(r"[-.]", _stem(name))[-1] for name in names})[:_MAX_TAGS_SHOWN]


def _stem(name: str) -> str:
    file = name.rpartition("/")[2]
    shard = NumberedShard.parse(file)
    return shard.stem.rstrip("-_") if shard else file[: -len(".gguf")]
