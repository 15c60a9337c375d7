"""From an order to samples and batches: in this process, a DataLoader or a Dask cluster."""

from ._batches import NO_BATCH, Batches
from ._collate import collate_samples
from ._dask import connect_to_cluster, index_on_cluster, result_of, to_bag, warm_hosts
from ._finish import Finisher
from ._loader import Loader
from ._locality import LocalityWatch
from ._pool import Pool, portable
from ._sampler import BatchSampler, FailureNotice, PlannedBatch, TwinIndex
from ._steps import Dropped, Step, describe_origin, make_step, run_steps
from ._stream import Broken, read_at

__all__ = [
    "NO_BATCH",
    "BatchSampler",
    "Batches",
    "Broken",
    "Dropped",
    "FailureNotice",
    "Finisher",
    "Loader",
    "LocalityWatch",
    "PlannedBatch",
    "Pool",
    "Step",
    "TwinIndex",
    "collate_samples",
    "connect_to_cluster",
    "describe_origin",
    "index_on_cluster",
    "make_step",
    "portable",
    "read_at",
    "result_of",
    "run_steps",
    "to_bag",
    "warm_hosts",
]
