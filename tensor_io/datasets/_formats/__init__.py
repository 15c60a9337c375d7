"""The dataset formats. Each turns one file into a `Shard`."""

from ._files import FILES
from ._format import LEAD_BYTES, DatasetFormat, ShardOptions
from ._megatron import MEGATRON, MEGATRON_MAGIC
from ._packing import Packing, packing_of, read_start
from ._registry import (
    Kind,
    format_named,
    format_of,
    kind_of_suffixes,
    parse_format,
    prepare,
    suffixes_of,
)
from ._rows import LLMC, NPY, TOKENS
from ._text import JSON, JSONL, TEXT, begins_with_object

__all__ = [
    "FILES",
    "JSON",
    "JSONL",
    "LEAD_BYTES",
    "LLMC",
    "MEGATRON",
    "MEGATRON_MAGIC",
    "NPY",
    "TEXT",
    "TOKENS",
    "DatasetFormat",
    "Kind",
    "Packing",
    "ShardOptions",
    "begins_with_object",
    "format_named",
    "format_of",
    "kind_of_suffixes",
    "packing_of",
    "parse_format",
    "prepare",
    "read_start",
    "suffixes_of",
]
