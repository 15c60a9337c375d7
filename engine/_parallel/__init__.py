"""Running each op on a group of devices, and the collectives between them."""

from ._collectives import all_gather, all_reduce, reduce_scatter
from ._device import ParallelDevice, ParallelTensor

__all__ = ["ParallelDevice", "ParallelTensor", "all_gather", "all_reduce", "reduce_scatter"]
