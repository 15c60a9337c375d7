"""Which files release 0.1.0 took, and in what format. Its states and indexes refer to those."""

import itertools
import re

from .._formats import FILES, DatasetFormat, Kind, parse_format
from ._entry import Entry

MARKER = re.compile(r"(^|/)(\.[^/]|_SUCCESS$|_temporary/|__MACOSX/|Thumbs\.db$)|/$")
_NOTE = re.compile(
    r"(^|/)(_[^/]*|readme[^/]*|licen[sc]e[^/]*)$|\.(md|json|ya?ml|idx|index|crc)$", re.IGNORECASE
)
_SHARD = re.compile(
    r"\.(tar|tgz|tfrecords?|tfrec|jsonl|ndjson|parquet|pq|npy|bin)(?:-\d+-of-\d+)?"
    r"(?:\.(?:gz|zstd?|bz2|xz|lz4))?$",
    re.IGNORECASE,
)
FORMAT_NAMES = ("webdataset", "tfrecord", "jsonl", "parquet", "npy", "tokens", "files")


def _format_named(entry: Entry) -> DatasetFormat | None:
    return parse_format(match[1]).format if (match := _SHARD.search(entry.name)) else None


def choose_as_released(entries: list[Entry], asked: Kind) -> tuple[DatasetFormat, list[Entry]]:
    chosen: list[Entry] = []
    for folder, group in itertools.groupby(entries, _searched_folder):
        files = list(group)
        chosen += _choose_in_folder(files, asked.format) if folder else files
    examples = {_format_named(each): each.url for each in chosen}
    if not asked.format and len(examples) > 1:
        raise ValueError(
            f"the files are of different kinds, such as {' and '.join(examples.values())}; "
            "narrow the pattern or pass format"
        )
    return asked.format or next(iter(examples)) or FILES, chosen


def _searched_folder(entry: Entry) -> str | None:
    return entry.path.removesuffix(entry.below) if entry.origin == "folder" else None


def _choose_in_folder(files: list[Entry], asked: DatasetFormat | None) -> list[Entry]:
    shards = [it for it in files if (named := _format_named(it)) and asked in (None, named)]
    if asked is FILES or not (asked or shards):
        return files
    if asked and shards:
        return shards
    return [it for it in files if _format_named(it) or not _NOTE.search(it.path)] or files
