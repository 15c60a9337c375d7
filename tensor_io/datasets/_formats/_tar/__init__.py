"""WebDataset's tar archives."""

from ._samples import WEBDATASET

__all__ = ["WEBDATASET"]
