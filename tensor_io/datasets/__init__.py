"""Datasets, read from their shards as they lie in the store."""

from ._dataset import Dataset, open_dataset
from ._errors import DamagedRecordError, DatasetChangedError, RandomAccessWarning
from ._pipeline import BatchSampler, Loader, collate_samples
from ._pipelines import Pipeline, mix

__all__ = [
    "BatchSampler",
    "DamagedRecordError",
    "Dataset",
    "DatasetChangedError",
    "Loader",
    "Pipeline",
    "RandomAccessWarning",
    "collate_samples",
    "mix",
    "open_dataset",
]
