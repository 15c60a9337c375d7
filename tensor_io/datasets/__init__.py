"""Datasets, read from their shards as they lie in the store."""

from ._collate import collate_samples
from ._dataset import Dataset, open_dataset
from ._errors import DamagedRecordError, DatasetChangedError, RandomAccessWarning
from ._loader import Loader
from ._sampler import BatchSampler

__all__ = [
    "BatchSampler",
    "DamagedRecordError",
    "Dataset",
    "DatasetChangedError",
    "Loader",
    "RandomAccessWarning",
    "collate_samples",
    "open_dataset",
]
