"""From what the user names (files, globs, brace ranges, folders) to an ordered list of files."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...fs._access import Store
from ...fs._objects import Blob
from ._formats import FILES, DatasetFormat, format_named

MAX_BRACE_NAMES = 1_000_000
_MAX_ASKED_SINGLY = 128  # a few rounds of requests are quicker than starting a listing client
_BRACES = re.compile(r"\{(\d{1,18}\.\.\d{1,18}|[^{},]*(?:,[^{},]*)+)\}")
_MARKER = re.compile(r"(^|/)(\.[^/]|_SUCCESS$|_temporary/|__MACOSX/|Thumbs\.db$)")
_NOTE = re.compile(
    r"(^|/)(_[^/]*|readme[^/]*|licen[sc]e[^/]*)$|\.(md|json|ya?ml|idx|index|crc)$", re.IGNORECASE
)


class DataFile(NamedTuple):
    """One file of a dataset, at the version that was found."""

    store: Store
    blob: Blob
    name: str  # its path below the folder that all the dataset's files share


class _Found(NamedTuple):
    store: Store
    path: str
    name: str  # its base name


def find_files(
    urls: Sequence[str], *, format: DatasetFormat | None, locate: Callable[[str], tuple[Store, str]]
) -> tuple[list[DataFile], DatasetFormat]:
    """The files in order, and their format. Matches are sorted; lists and braces keep theirs."""
    found: list[_Found] = []
    searched = False
    for url in urls:
        store, pattern = locate(url)
        paths = expand_braces(pattern)
        for path in paths:
            matches = _search(
                store, path, url=url, format=format, alone=len(paths) * len(urls) == 1
            )
            searched |= matches is not None
            found += [_Found(store, each, store.split(each)[1]) for each in matches or [path]]
    format = format or _detect(found, several=searched or len(found) > 1)
    opened: list[tuple[Store, Blob]] = []
    for _, group in itertools.groupby(found, _folder_of):
        neighbours = list(group)
        store = neighbours[0].store
        paths = [each.path for each in neighbours]
        opened += [(store, blob) for blob in _open_all(store, paths, listed=searched)]
    all_urls = [blob.url for _, blob in opened]
    lowest, highest = min(all_urls).split("/")[:-1], max(all_urls).split("/")[:-1]
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(lowest, highest, strict=False))
    shared = sum(len(folder) + 1 for folder, _ in pairs)
    return [DataFile(store, blob, blob.url[shared:]) for store, blob in opened], format


def expand_braces(pattern: str) -> list[str]:
    """As a shell does: "{08..10}" is 08, 09 and 10, and "{a,b}" is a and b."""
    choices: list[Sequence[object]] = []
    widths: list[int] = []
    for place, text in enumerate(_BRACES.split(pattern)):
        if place % 2 == 0 or "," in text:
            choices.append(text.split(",") if place % 2 else [text])
            widths.append(0)
            continue
        ends = text.split("..")
        first, last = map(int, ends)
        choices.append(range(first, last + 1) if first <= last else range(first, last - 1, -1))
        padded = any(len(end) > 1 and end.startswith("0") for end in ends)
        widths.append(max(map(len, ends)) if padded else 0)
    if (count := math.prod(map(len, choices))) > MAX_BRACE_NAMES:
        raise ValueError(
            f"the braces stand for {count:,} files, and the limit is {MAX_BRACE_NAMES:,}; "
            "check the range"
        )
    return [
        "".join(str(part).zfill(width) for part, width in zip(parts, widths, strict=True))
        for parts in itertools.product(*choices)
    ]


def _open_all(store: Store, paths: list[str], *, listed: bool) -> list[Blob]:
    if listed or len(paths) > _MAX_ASKED_SINGLY:
        return store.open_listed(paths)
    blobs = store.open_together(paths)
    return [blobs.get(path) or store.open(path) for path in paths]


def _folder_of(found: _Found) -> str:
    return found.store.describe(found.store.split(found.path)[0])


def _search(
    store: Store, path: str, *, url: str, format: DatasetFormat | None, alone: bool
) -> list | None:
    """The files that a glob or folder holds, or None if the path names one file."""
    is_http = "://" in path
    pattern = path.partition("?")[0].partition("://")[2].partition("/")[2] if is_http else path
    if re.search(r"[*?[]", pattern):
        entries = store.fs.glob(path, detail=True)
        assert isinstance(entries, dict)
        root = len(re.split(r"[*?[]", path)[0].rpartition("/")[0])
        files = [str(name) for name, entry in entries.items() if entry["type"] != "directory"]
        if matches := [name for name in files if not _MARKER.search(name[root:])]:
            return sorted(matches)
        if not store.fs.isfile(path):  # a name such as "data[1].jsonl"
            raise FileNotFoundError(f"no file matches {store.describe(path)}; check the pattern")
        return None
    # Among many names, asking the store about each would cost a request apiece.
    ask = store.is_local or (alone and not is_http) or url.endswith("/")
    if not ask and not is_http:
        ask = "." not in store.split(path)[1] and not re.search(r"\d$", path)
    if not ask or (store.fs.isfile(path) and not url.endswith("/")) or not store.fs.isdir(path):
        return None
    root = len(path.rstrip("/"))
    files = sorted(
        name for name in map(str, store.fs.find(path)) if not _MARKER.search(name[root:])
    )
    if shards := _choose_in_folder([name for name in files if not name.endswith("/")], format):
        return shards
    raise FileNotFoundError(f"{store.describe(path)} holds no data files; check the path")


def _choose_in_folder(files: list[str], format: DatasetFormat | None) -> list[str]:
    """Leave out the notes and listings that lie beside shards. In a plain folder, all is data."""
    shards = [name for name in files if format_named(name) and format in (None, format_named(name))]
    if format is FILES or not (format or shards):
        return files
    if format and shards:
        return shards
    return [name for name in files if format_named(name) or not _NOTE.search(name)] or files


def _detect(found: list[_Found], *, several: bool) -> DatasetFormat:
    examples = {format_named(each.name): each.store.describe(each.path) for each in found}
    if len(examples) > 1:
        raise ValueError(
            f"the files are of different kinds, such as {' and '.join(examples.values())}; "
            'narrow the pattern or pass format, which is "files" for one sample to a file'
        )
    [(format, example)] = examples.items()
    if format is None and not several:
        found[0].store.open(found[0].path)  # that it is missing matters more
        raise ValueError(
            f'the name {example} does not tell its format; pass format="jsonl" or such'
        )
    return format or FILES
