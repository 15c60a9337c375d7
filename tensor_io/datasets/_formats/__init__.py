"""The dataset formats. Each turns one file into a `Shard`."""

from ._files import FILES
from ._format import DatasetFormat
from ._registry import format_named, parse_format, shard_maker

__all__ = ["FILES", "DatasetFormat", "format_named", "parse_format", "shard_maker"]
