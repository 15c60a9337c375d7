"""Which of the files are data, and in what format. Content decides, and then the name.

Of the files that share a suffix only the largest is looked at, so opening a dataset reads little.
"""

import re
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ....cache._records import OfflineError
from ....fs._objects import Blob, RemoteBlob
from .._formats import (
    FILES,
    JSON,
    JSONL,
    LEAD_BYTES,
    LLMC,
    NPY,
    TEXT,
    TOKENS,
    DatasetFormat,
    Kind,
    Packing,
    begins_with_object,
    format_named,
    format_of,
    kind_of_suffixes,
    packing_of,
    parse_format,
    read_start,
    suffixes_of,
)
from .._shards import Damage, Sample
from ._entry import Entry

_MAX_LOOKS = 16  # more suffixes than these make a plain folder, whose files are checked as read
_LARGE_TEXT_BYTES = 2**20
_PRIVATE = re.compile(r"(^|/)_[^/=]*(/|$)")  # as Spark and Hive have it; "_day=1" is a partition
_NOTE = re.compile(
    r"(^|/)(readme[^/]*|licen[sc]e[^/]*|manifest|(dataset_(infos?|dict)|features|state|index)\.json)$"
    r"|(\.(md|ya?ml|idx|index|crc|metadata|py|tmp)|-manifest\.csv)$",
    re.IGNORECASE,
)
_SHARD_NAME = re.compile(
    r"\d-of-\d|^(part|shard)[-_.]?\w{0,2}[-_.]?\d|^(train|valid|validation|val|dev|test)\.\w+$",
    re.IGNORECASE,
)
_SPLIT_NAME = re.compile(r"[-_.](train|valid|validation|val|dev|test)\.\w+$", re.IGNORECASE)
_UNREAD_CONTAINERS = {b"Obj\x01": "Avro", b"ORC\n": "ORC", b"ORC\0": "ORC", b"WARC/1": "WARC"}
_UNREAD_CONTAINERS |= {b"\x0a\x23\xd7\xce": "RecordIO", b"\x83\xafp\xd1\r\x88J?": "Riegeli"}
_MEDIA = (b"\xff\xd8\xff", b"\x89PNG", b"RIFF", b"fLaC")  # which need no closer look
_AS_FILES = 'format="files" for one sample to a file'


def holds_shards(format: DatasetFormat | None) -> bool:
    return format is not None and not format.is_everyday


def leave_out_notes(entries: list[Entry], asked: DatasetFormat | None) -> list[Entry]:
    """What may be shards, without the notes, listings and writers' files that lie beside them."""
    public = [it for it in entries if it.origin == "name" or not _PRIVATE.search(it.below)]
    entries = public or entries
    in_folders = [each for each in entries if each.origin == "folder"]
    # `datasets` keeps the results of `map` beside the files that it saved.
    saved = {
        each.path.removesuffix("state.json") for each in in_folders if each.name == "state.json"
    }
    named = {each.path: format_named(each.name) for each in in_folders}
    has_asked = asked is not None and not asked.is_everyday and asked in named.values()
    has_shards = any(map(holds_shards, named.values()))

    def is_data(entry: Entry) -> bool:
        format = named[entry.path]
        if entry.name.startswith("cache-") and entry.path.removesuffix(entry.name) in saved:
            return False
        if has_asked or holds_shards(format):
            return asked in (None, format) or not (has_asked or asked in named.values())
        is_listing = has_shards and asked is None and entry.name.lower().endswith(".json")
        return not (is_listing or _NOTE.search(entry.below))

    kept = [each for each in entries if each.origin != "folder" or is_data(each)]
    if asked and any(named.get(each.path) is asked for each in kept):
        kept = [each for each in kept if named.get(each.path, asked) is asked]
    return kept or entries


class Finding(NamedTuple):
    """About the files that share a suffix."""

    entry: Entry  # the largest of them
    blob: Blob
    format: DatasetFormat | None
    packing: Packing | None
    lead: bytes = b""
    is_sure: bool = False  # that they are shards, and not one sample each


def examine(
    entry: Entry, blob: Blob, *, asked: Kind, layout_of: Callable[[Blob], str | None], looks: bool
) -> Finding:
    named = kind_of_suffixes(*suffixes_of(entry.name))
    if layout := layout_of(blob):  # an index has been made of it, which saves the look
        indexed = parse_format(layout)
        if (
            indexed.format
            and not indexed.format.wants_example
            and asked.format in (None, indexed.format, _family(indexed.format))
        ):
            return Finding(entry, blob, indexed.format, indexed.packing, is_sure=True)
    # A look delays the first batch by a request, and reading refuses a misnamed shard anyway.
    is_clear = holds_shards(named.format) and named.format is not TOKENS
    # What was downloaded whole is at hand, and may have been unpacked on its way.
    is_at_hand = not isinstance(blob, RemoteBlob) or blob.source.survey
    if is_clear and asked.format in (None, named.format) and not is_at_hand:
        looks = False
    packing, lead = (looks and _look(entry, blob)) or (None, b"")
    seen = format_of(lead)
    if seen is None and (named.format or asked.format) is JSON and begins_with_object(lead):
        # One object: on a line of its own it may be a short shard of JSON Lines.
        seen_once = JSONL if lead.strip().endswith(b"}") and b"\n" not in lead.strip() else JSON
        is_sure = asked.format is not None or _is_named_as_shard(entry, packing)
        is_cut = len(lead) == LEAD_BYTES and b"\n" not in lead
        return Finding(entry, blob, JSONL if is_cut else seen_once, packing, lead, is_sure)
    if asked.format and _family(seen) is not _family(asked.format):
        if asked.format is TOKENS and NPY in (seen, named.format):
            raise ValueError(f"{blob.url} states its own dtype; pass window alone")
        seen = asked.format
    format = seen or named.format
    if not packing and not format_of(lead) and not (format and format.selects_columns):
        # Bytes that show neither: the name knows of packings with no mark, and of damaged files.
        is_unpacked = _family(format) is JSON and begins_with_object(lead)  # by a web server, say
        packing = None if is_unpacked else asked.packing or named.packing
    is_sure = bool(asked.format) or holds_shards(format)
    is_sure = is_sure or (format is not None and _is_named_as_shard(entry, packing))
    return Finding(entry, blob, format, packing, lead, is_sure)


def _family(format: DatasetFormat | None) -> DatasetFormat | None:
    """Users need not know which of two kinds of JSON, or of token file, they have."""
    return JSON if format is JSONL else TOKENS if format is LLMC else format


def _is_named_as_shard(entry: Entry, packing: Packing | None) -> bool:
    return packing is not None or bool(_SHARD_NAME.search(entry.name))


def _look(entry: Entry, blob: Blob) -> tuple[Packing | None, bytes] | None:
    """A file's packing and lead. They are remembered, since its first block may not stay cached."""
    store, key = entry.store, f"dataset/lead/{blob.version}/{blob.identity}"
    if not store.is_local and (known := store.recall(key)):
        return packing_of(known[:16]), known[16:]
    try:
        packing = packing_of(start := blob.read(0, 16))
        lead = read_start(blob, packing, LEAD_BYTES) if not packing or packing.load_library else b""
    except OfflineError:
        return None
    if not store.is_local:
        store.remember(key, start.ljust(16, b"\1") + lead)
    return packing, lead


def examine_all(
    files: Sequence[tuple[Entry, Blob]], *, asked: Kind, layout_of: Callable[[Blob], str | None]
) -> list[Finding]:
    """For each file, the finding about its kind."""
    suffixes = [suffixes_of(entry.name) for entry, _ in files]
    largest: dict[tuple[str, str], tuple[Entry, Blob]] = {}
    for suffix, file in zip(suffixes, files, strict=True):
        if suffix not in largest or file[1].size > largest[suffix][1].size:
            largest[suffix] = file
    findings = {
        suffix: examine(*file, asked=asked, layout_of=layout_of, looks=number < _MAX_LOOKS)
        for number, (suffix, file) in enumerate(largest.items())
    }
    # One name like "wiki.train.txt" may be a document's, but not if all are like it.
    if all(_SPLIT_NAME.search(entry.name) for entry, _ in files):
        for suffix, finding in findings.items():
            findings[suffix] = finding._replace(is_sure=finding.format is not None)
    return [findings[suffix] for suffix in suffixes]


def decide(findings: list[Finding], *, is_several: bool, prefers_files: bool) -> DatasetFormat:
    """The format of the whole dataset."""
    kinds = list({id(each): each for each in findings}.values())
    sure = [each for each in kinds if each.is_sure]
    if len(formats := {_family(each.format): each for each in kinds}) > 1 and sure:
        raise ValueError(
            "the files are of different kinds, such as "
            f"{' and '.join(each.entry.url for each in list(formats.values())[:3])}; narrow the "
            f'pattern or pass format, which is "files" for one sample to a file'
        )
    for each in kinds:
        for magic, container in _UNREAD_CONTAINERS.items():
            if each.format is None and each.lead.startswith(magic):
                raise ValueError(
                    f"{each.entry.url} holds {container} records, which millpond does not read; "
                    f"convert it to Parquet, or pass {_AS_FILES}"
                )
    first = (sure or kinds)[0]
    if first.format and (sure or not is_several):
        return first.format
    if not is_several:
        raise ValueError(
            f"neither the name nor the content of {first.entry.url} tells its format; "
            'pass format="csv" or such'
        )
    if not prefers_files and len(formats) == 1 and all(map(_is_table, kinds)):
        assert first.format
        return first.format
    if not prefers_files and (doubt := _doubtful(kinds)):
        warnings.warn(
            f"each file is read as one sample, though {doubt.entry.url} may hold many records; "
            f'pass its format to read those, or format="files" to keep this',
            stacklevel=5,
        )
    return FILES


def _is_table(finding: Finding) -> bool:
    """CSV, TSV or a JSON array. A text or a JSON object is more likely to be one document."""
    return finding.format not in (None, TEXT) and not begins_with_object(finding.lead)


def _doubtful(kinds: list[Finding]) -> Finding | None:
    is_all_text = all(each.format for each in kinds)  # and so not labels beside pictures
    for each in kinds:
        if is_all_text and (_is_table(each) or each.blob.size > _LARGE_TEXT_BYTES):
            return each
        extension = suffixes_of(each.entry.name)[0]
        if not extension and _is_named_as_shard(each.entry, each.packing):
            return each
    return None


def warn_of_shards(samples: list[Sample | Damage]) -> list[Sample | Damage]:
    """An amendment for files that were taken as one sample each without being looked at."""
    for sample in samples:
        if not isinstance(sample, dict) or sample["data"].startswith(_MEDIA):
            continue
        if holds_shards(format := format_of(sample["data"][:4096])):
            assert format
            warnings.warn(
                f"{sample['__key__']} is read as one sample, though it holds {format.name} "
                'records; narrow the pattern to read those, or pass format="files" to keep this',
                stacklevel=2,
            )
    return samples
