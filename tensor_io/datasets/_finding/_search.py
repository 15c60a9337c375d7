"""From files, globs, brace ranges and folders to an ordered list of paths."""

import glob
import itertools
import math
import re
from collections.abc import Callable, Sequence

from ....fs._access import Store
from ._entry import Entry
from ._released import MARKER as RELEASED_MARKER
from ._tables import DELTA_LOG, live_files

MAX_BRACE_NAMES = 1_000_000
_BRACES = re.compile(r"\{(\d{1,18}\.\.\d{1,18}|[^{},]*(?:,[^{},]*)+)\}")
_MARKER = re.compile(
    r"(^|/)(\.[^/]|_SUCCESS$|_temporary/|__MACOSX/|Thumbs\.db$|[Dd]esktop\.ini$)"
    r"|(/|_\$folder\$|\._COPYING_)$"
)


def search(
    urls: Sequence[str], locate: Callable[[str], tuple[Store, str]], *, as_released: bool
) -> list[Entry]:
    """Matches are sorted; lists and braces keep their order."""
    found: list[Entry] = []
    for url in urls:
        store, pattern = locate(url)
        may_be_literal = store.is_local or ".." not in pattern
        is_literal = "{" not in pattern or (may_be_literal and _exists(store, pattern))
        paths = [pattern] if is_literal else expand_braces(pattern)
        for path in paths:
            alone = len(paths) * len(urls) == 1
            found += _search(store, path, url=url, alone=alone, as_released=as_released)
    named = {at: entry.url for at, entry in enumerate(found) if entry.origin == "name"}
    shared = shared_folder_length(list(named.values()))
    for at, url in named.items():
        folder, slash, _ = url[shared:].rpartition("/")
        found[at] = found[at]._replace(below=folder + slash + found[at].below)
    return found


def shared_folder_length(urls: Sequence[str]) -> int:
    lowest, highest = (pick(urls, default="").split("/")[:-1] for pick in (min, max))
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(lowest, highest, strict=False))
    return sum(len(folder) + 1 for folder, _ in pairs)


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


def _exists(store: Store, path: str) -> bool:
    try:
        return store.fs.exists(path)
    except PermissionError:  # what S3 says of a missing key to those who may not list
        return False


def _search(store: Store, path: str, *, url: str, alone: bool, as_released: bool) -> list[Entry]:
    is_http = "://" in path
    pattern = path.partition("?")[0].partition("://")[2].partition("/")[2] if is_http else path
    # Names often hold brackets and hardly ever a star, and asking a store costs a request.
    is_odd = bool(re.search(r"[*?[]", pattern))
    if is_odd and not ((store.is_local or "*" not in pattern) and _exists(store, path)):
        return _match(store, path, as_released=as_released)
    # Among many names, asking the store about each would cost a request apiece.
    ask = store.is_local or ((alone or is_odd) and not is_http) or url.endswith("/")
    if not ask and not is_http:
        ask = "." not in store.split(path)[1] and not re.search(r"\d$", path)
    if not ask or (store.fs.isfile(path) and not url.endswith("/")) or not store.fs.isdir(path):
        return [Entry(store, path, store.split(path)[1], "name")]
    root = len(path.rstrip("/")) + 1
    files = [
        Entry(store, name, name[root:], "folder") for name in sorted(map(str, store.fs.find(path)))
    ]
    live = files if as_released else live_files(store.describe(path), files)
    live = live if as_released or "=" not in path else _live_part(store, path.rstrip("/"), live)
    if entries := _unmarked(live, as_released=as_released):
        return entries
    raise FileNotFoundError(f"{store.describe(path)} holds no data files; check the path")


def _match(store: Store, path: str, *, as_released: bool) -> list[Entry]:
    folder, pattern = re.split(r"[*?]", path)[0].rpartition("/")[0], path
    if "[" in folder and _exists(store, folder):
        pattern = glob.escape(folder) + path[len(folder) :]
    else:
        folder = re.split(r"[*?[]", path)[0].rpartition("/")[0]
    listed = store.fs.glob(pattern, detail=True)
    assert isinstance(listed, dict)
    names = sorted(str(name) for name, entry in listed.items() if entry["type"] != "directory")
    root = len(folder) + 1
    matches = [Entry(store, name, name[root:], "glob") for name in names]
    entries = _unmarked(matches, as_released=as_released)
    if entries := entries if as_released else _live_part(store, folder, entries):
        return entries
    if store.fs.isfile(path):
        return [Entry(store, path, store.split(path)[1], "name")]
    raise FileNotFoundError(f"no file matches {store.describe(path)}; check the pattern")


def _live_part(store: Store, folder: str, entries: list[Entry]) -> list[Entry]:
    """Those that hold live rows, if the folder is a Delta table's or one of its partitions."""
    if "://" in folder or not any(each.name.endswith(".parquet") for each in entries):
        return entries
    table = folder
    while not _exists(store, log := f"{table}/{DELTA_LOG}"):
        table, _, name = table.rpartition("/")
        if "=" not in name:
            return entries
    root = len(table) + 1
    logs = [Entry(store, name, name[root:], "glob") for name in map(str, store.fs.find(log))]
    data = [it._replace(below=it.path[root:]) for it in entries if not it.path.startswith(log)]
    return live_files(store.describe(table), logs + data, is_whole=False)


def _unmarked(entries: list[Entry], *, as_released: bool) -> list[Entry]:
    marker = RELEASED_MARKER if as_released else _MARKER
    return [each for each in entries if each.below and not marker.search(each.below)]
