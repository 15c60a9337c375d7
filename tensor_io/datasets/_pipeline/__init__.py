"""From an order to samples and batches: in this process, a DataLoader or a Dask cluster."""

from ._collate import collate_samples
from ._dask import index_on_cluster, to_bag, warm_hosts
from ._finish import Finisher
from ._loader import Loader
from ._locality import LocalityWatch
from ._sampler import BatchSampler, FailureNotice, PlannedBatch
from ._stream import Broken, group_by

__all__ = [
    "BatchSampler",
    "Broken",
    "FailureNotice",
    "Finisher",
    "Loader",
    "LocalityWatch",
    "PlannedBatch",
    "collate_samples",
    "group_by",
    "index_on_cluster",
    "to_bag",
    "warm_hosts",
]
