"""Puts together the search, the split, the format and the fields that paths give."""

import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ....fs._access import Store
from ....fs._objects import Blob
from .._formats import (
    FILES,
    MEGATRON,
    MEGATRON_MAGIC,
    TOKENS,
    DatasetFormat,
    Kind,
    ShardOptions,
    kind_of_suffixes,
    prepare,
    suffixes_of,
)
from .._shards import Damage, Sample, Shard
from ._detection import Finding, decide, examine_all, leave_out_notes, warn_of_shards
from ._entry import Entry
from ._paths import classes_by_path, partition_fields
from ._released import FORMAT_NAMES, choose_as_released
from ._search import search, shared_folder_length
from ._splits import choose_split, splits_by_card, splits_by_name

_MAX_ASKED_SINGLY = 128  # a few rounds of requests are quicker than starting a listing client


class Request(NamedTuple):
    """What `open_dataset` was asked for."""

    urls: Sequence[str]
    locate: Callable[[str], tuple[Store, str]]
    kind: Kind
    options: ShardOptions
    split: str | None
    has_labels: bool
    layout_of: Callable[[Blob], str | None]  # by the index, if one was given

    @property
    def finds_as_released(self) -> bool:
        """Not if it asks for something that release 0.1.0 did not have."""
        is_new = self.split or self.has_labels or self.options.stride
        is_known = not self.kind.format or self.kind.format.name in FORMAT_NAMES
        return self.options.as_released and is_known and not is_new


class Found(NamedTuple):
    format: DatasetFormat
    shards: list[Shard]
    names: list[str]  # their paths below the folder that all of them share
    classes: list[str] | None


def find_shards(request: Request) -> Found:
    as_released = request.finds_as_released
    entries = search(request.urls, request.locate, as_released=as_released)
    entries = everything = entries if as_released else _with_token_files(entries, request)
    where = everything[0].url.removesuffix(everything[0].below)
    class_of = classes_by_path(everything) if request.has_labels else None
    if request.split is not None:
        entries = choose_split(entries, request.split, url=where)
    if class_of is not None and not (entries := [it for it in entries if it.path in class_of]):
        raise ValueError(f'labels="folders" needs a folder for each class, and {where} has none')
    tell_format = _tell_format_as_released if as_released else _tell_format
    format, entries, blobs, findings = tell_format(entries, request)
    if request.split is None:
        _warn_of_splits(everything, entries, format, where)

    shared = shared_folder_length([blob.url for blob in blobs])
    names = [blob.url[shared:] for blob in blobs]
    classes = None if class_of is None else sorted(set(class_of.values()))
    fields = [{}] * len(entries) if format is FILES else partition_fields(entries)
    if class_of is not None and classes:
        labels = {name: number for number, name in enumerate(classes)}
        fields = [
            {**own, "label": labels[class_of[it.path]]}
            for own, it in zip(fields, entries, strict=True)
        ]
    shards = _open_shards(format, entries, blobs, findings, names, fields, request)
    return Found(format, shards, names, classes)


def _tell_format(
    entries: list[Entry], request: Request
) -> tuple[DatasetFormat, list[Entry], list[Blob], list[Finding]]:
    """The format, and the files that are data: their entries, blobs and findings."""
    if request.kind.format is FILES:
        return FILES, entries, _open_all(entries), []
    data = leave_out_notes(entries, request.kind.format)
    blobs = _open_all(data)
    files = list(zip(data, blobs, strict=True))
    findings = examine_all(files, asked=request.kind, layout_of=request.layout_of)
    is_several = len(entries) > 1 or entries[0].origin != "name"
    format = decide(findings, is_several=is_several, prefers_files=request.has_labels)
    if format is FILES:  # in a plain folder, all is data
        return FILES, entries, blobs if len(data) == len(entries) else _open_all(entries), []
    if format is TOKENS and request.kind.format is None and _has_megatron_index(data[0]):
        return MEGATRON, data, blobs, [each._replace(format=MEGATRON) for each in findings]
    return format, data, blobs, findings


def _tell_format_as_released(
    entries: list[Entry], request: Request
) -> tuple[DatasetFormat, list[Entry], list[Blob], list[Finding]]:
    format, data = choose_as_released(entries, request.kind)
    blobs = _open_all(data)
    packings = (request.kind.packing or kind_of_suffixes(*suffixes_of(it.name))[1] for it in data)
    findings = [Finding(*file, format, next(packings)) for file in zip(data, blobs, strict=True)]
    return format, data, blobs, [] if format is FILES else findings


def _open_shards(
    format: DatasetFormat,
    entries: list[Entry],
    blobs: list[Blob],
    findings: list[Finding],
    names: list[str],
    fields: Sequence[Mapping[str, Any]],
    request: Request,
) -> list[Shard]:
    prepare(format, request.options, {each.packing for each in findings if each.packing})
    companions: Sequence[Blob | None] = [None] * len(entries)
    if suffix := format.companion_suffix:
        companions = _open_all([_with_suffix(entry, suffix) for entry in entries])
    example = findings[0].lead if format.wants_example else b""
    watch = (warn_of_shards,) if format is FILES and request.kind.format is None else ()
    asked, shards = request.options, []
    columns, numbers = asked.columns, (asked.dtype, asked.window, asked.stride)
    for at, (entry, blob, own) in enumerate(zip(entries, blobs, fields, strict=True)):
        own_format, packing = findings[at][2:4] if findings else (format, None)
        if packing and not (packing.load_library and format.takes_packing):
            raise ValueError(
                f"{blob.url}: {format.name} data cannot be read from {packing.name}; unpack it"
            )
        stored = columns and [name for name in columns if name not in own]
        options = ShardOptions(
            names[at], packing, stored, *numbers, example, companions[at], asked.as_released
        )
        shard = (own_format or format).open_shard(entry.store, blob, options)
        if wanted := {name: own[name] for name in own if columns is None or name in columns}:
            shard.amendments += (_AddFields(wanted),)
        shard.amendments += watch
        shards.append(shard)
    return shards


class _AddFields(NamedTuple):
    fields: dict[str, Any]

    def __call__(self, samples: list[Sample | Damage]) -> list[Sample | Damage]:
        for sample in samples:
            if isinstance(sample, dict):
                sample.update(self.fields)
        return samples


def _warn_of_splits(
    everything: list[Entry], data: list[Entry], format: DatasetFormat, where: str
) -> None:
    searched = [each for each in data if each.origin != "name"]
    splits = splits_by_name(searched, by_file_names=format is not FILES)
    if len(splits) < 2 and format is not FILES:
        splits = splits_by_card(everything, is_needed=False)
        listed = {each.path for files in splits.values() for each in files}
        if len(splits) == 1 and (stray := [it for it in searched if it.path not in listed]):
            warnings.warn(
                f"{where}README.md leaves out files such as {stray[0].below}, and they are being "
                f'read too; leave them out with split="{min(splits)}"',
                stacklevel=5,
            )
    if len(splits) > 1:
        warnings.warn(
            f"{where} has the splits {', '.join(sorted(splits))}, and all are being read as one; "
            f'choose with split="{"train" if "train" in splits else min(splits)}"',
            stacklevel=5,
        )


def _open_all(entries: list[Entry]) -> list[Blob]:
    blobs: list[Blob] = []
    is_listed = any(each.origin != "name" for each in entries)
    for _, group in itertools.groupby(entries, _folder_of):
        neighbours = list(group)
        store, paths = neighbours[0].store, [each.path for each in neighbours]
        if is_listed or len(paths) > _MAX_ASKED_SINGLY:
            blobs += store.open_listed(paths)
        else:
            opened = store.open_together(paths)
            blobs += [opened.get(path) or store.open(path) for path in paths]
    return blobs


def _folder_of(entry: Entry) -> str:
    return entry.store.describe(entry.store.split(entry.path)[0])


def _with_suffix(entry: Entry, suffix: str, *, replaces: bool = True) -> Entry:
    folder, name = entry.store.split(entry.path)
    name = f"{name.rpartition('.')[0] if replaces else name}.{suffix}"
    below = entry.below.removesuffix(entry.name) + name
    return entry._replace(path=entry.store.join(folder, name), below=below)


def _has_megatron_index(entry: Entry) -> bool:
    try:
        return (
            entry.store.open(_with_suffix(entry, "idx").path).read(0, 16).startswith(MEGATRON_MAGIC)
        )
    except (FileNotFoundError, PermissionError):
        return False


def _with_token_files(entries: list[Entry], request: Request) -> list[Entry]:
    """A Megatron pair goes by its .bin, but users also name the .idx, both, or their prefix."""
    if request.kind.format not in (None, MEGATRON):
        return entries
    paths, found = {each.path for each in entries}, []
    for entry in entries:
        if entry.name.endswith(".idx") and entry.origin != "folder":
            tokens = _with_suffix(entry, "bin")
            found += (
                [] if tokens.path in paths else [tokens if _has_megatron_index(entry) else entry]
            )
        elif entry.origin == "name" and _is_bare_prefix(entry, request, is_alone=len(paths) == 1):
            found.append(_with_suffix(entry, "bin", replaces=False))
        else:
            found.append(entry)
    return found


def _is_bare_prefix(entry: Entry, request: Request, *, is_alone: bool) -> bool:
    if entry.name.endswith(".bin"):
        return False
    if request.kind.format is MEGATRON:
        return True
    is_missing = is_alone and "." not in entry.name and not entry.store.fs.isfile(entry.path)
    return is_missing and _has_megatron_index(_with_suffix(entry, "bin", replaces=False))
