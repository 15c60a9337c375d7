"""Fields that a file's path gives its samples: partition columns, and labels."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from ._entry import Entry
from ._splits import split_folder

_NULL = "__HIVE_DEFAULT_PARTITION__"
_is_whole = re.compile(r"-?(0|[1-9][0-9]{0,17})").fullmatch


def partition_fields(entries: list[Entry]) -> list[Mapping[str, Any]]:
    """From folders named COLUMN=VALUE. A column is of integers if all its values are."""
    paths = [
        {unquote(name): unquote(text) for name, equals, text in parts if name and equals}
        for parts in ([folder.partition("=") for folder in each.folders] for each in entries)
    ]
    pairs = {pair for fields in paths for pair in fields.items() if pair[1] != _NULL}
    texts = {name for name, text in pairs if not _is_whole(text)}
    values = {(name, text): text if name in texts else int(text) for name, text in pairs}
    return [
        {pair[0]: values.get(pair) for pair in fields.items()}
        if entry.fields is None
        else entry.fields
        for entry, fields in zip(entries, paths, strict=True)
    ]


def classes_by_path(entries: list[Entry]) -> dict[str, str]:
    """Each file's first folder or, where all classes lie in splits' folders, the next one."""
    nested = [each for each in entries if each.folders]
    depths = [split_folder(each.folders) for each in nested]
    below_splits = [
        (each, depth + 1)
        for each, depth in zip(nested, depths, strict=True)
        if depth is not None and depth + 1 < len(each.folders)
    ]
    if 2 * len(below_splits) > len(nested):  # not so if "train" is one class among vehicles
        return {each.path: each.folders[depth] for each, depth in below_splits}
    return {each.path: each.folders[0] for each in nested}
