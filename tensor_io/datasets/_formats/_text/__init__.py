"""The formats that are UTF-8 text."""

from ._csv import CSV, TSV
from ._json import JSON, JSONL, begins_with_object
from ._lines import TEXT

__all__ = ["CSV", "JSON", "JSONL", "TEXT", "TSV", "begins_with_object"]
