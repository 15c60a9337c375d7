"""The work of `millpond embed`: a vector for each record of a dataset, in one file."""

from ._job import Summary, embed_dataset
from ._records import Source
from ._workers import ModelOptions

__all__ = ["ModelOptions", "Source", "Summary", "embed_dataset"]
