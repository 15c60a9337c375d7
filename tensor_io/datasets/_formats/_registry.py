"""The list of formats, and what a file's name, its first bytes and the caller's options say."""

import re
from typing import NamedTuple

from ._arrow import ARROW, PARQUET
from ._files import FILES
from ._format import DatasetFormat, ShardOptions
from ._mds import MDS
from ._megatron import MEGATRON
from ._packing import GZIP, PACKINGS, Packing
from ._rows import LLMC, NPY, TOKENS
from ._tar import WEBDATASET
from ._text import CSV, JSON, JSONL, TEXT, TSV
from ._tfrecord import TFRECORD

FORMATS = (WEBDATASET, TFRECORD, JSONL, JSON, CSV, TSV, TEXT, PARQUET, ARROW, MDS)
FORMATS += (NPY, TOKENS, LLMC, MEGATRON, FILES)

_BY_SUFFIX = {suffix: each for each in FORMATS for suffix in each.suffixes}
_PACKINGS = {suffix: each for each in PACKINGS for suffix in each.suffixes}
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+$")
_EXTENSION = re.compile(r"[a-z0-9]{0,9}[a-z][a-z0-9]?")


class Kind(NamedTuple):
    """What a file holds, and how that is compressed. Either may be unknown."""

    format: DatasetFormat | None
    packing: Packing | None


def suffixes_of(name: str) -> tuple[str, str]:
    """A base name's extension and its compression's, in lower case. Either may be empty."""
    stem, dot, last = name.lower().rpartition(".")
    packed = last if dot and last in _PACKINGS else ""
    if packed:
        _, dot, last = stem.rpartition(".")
    last = _SHARD_NUMBER.sub("", last) if "-" in last else last
    return last if dot and _EXTENSION.fullmatch(last) else "", packed


def kind_of_suffixes(extension: str, packed: str) -> Kind:
    packed = {"tgz": "gz", "tzst": "zst"}.get(extension, packed)
    return Kind(_BY_SUFFIX.get(extension), _PACKINGS.get(packed))


def format_named(name: str) -> DatasetFormat | None:
    """The format that a file's base name suggests."""
    return _BY_SUFFIX.get(suffixes_of(name)[0])


def format_of(lead: bytes) -> DatasetFormat | None:
    """The format that a file's unpacked start proves."""
    return next((each for each in FORMATS if each.recognizes and each.recognizes(lead)), None)


def parse_format(format: str) -> Kind:
    """From `format=`, or from a shard's layout."""
    text = str(format).strip().lower().lstrip(".")
    name, _, packed = text.partition(",")[0].partition(".")
    found = next((each for each in FORMATS if name in (each.name, *each.suffixes)), None)
    packing = GZIP if name == "tgz" else _PACKINGS.get(packed)
    if found and (not packed or (packing and found.takes_packing)):
        return Kind(found, packing)
    names = ", ".join(each.name for each in FORMATS)
    raise ValueError(f"format is {format!r}; use one of {names}")


def prepare(format: DatasetFormat, options: ShardOptions, packings: set[Packing]) -> None:
    """Check the options against the format, and import now what its background threads need."""
    if any(getattr(options, name) is None for name in format.needs):
        hints = {"dtype": 'dtype="uint16"', "window": "window=1024"}
        raise ValueError(
            f"a flat token file needs {' and '.join(format.needs)}, as in "
            + ", ".join(hints[name] for name in format.needs)
        )
    if options.dtype is not None and options.dtype.kind == "U":
        if not format.guesses_types:
            raise ValueError(f"dtype=str is for CSV and TSV, not {format.name} data")
    elif options.dtype is not None and not format.takes_dtype:
        raise ValueError(
            f"dtype is for flat token files, and {format.name} data states its own types"
        )
    if options.window is not None and not format.takes_window:
        raise ValueError(
            f"window is for flat token files and flat .npy arrays, not {format.name} data"
        )
    if options.stride is not None and options.window is None:
        raise ValueError("stride is the distance between windows of tokens; pass window too")
    for load in (format.load_libraries, *(packing.load_library for packing in packings)):
        if load:
            load()
