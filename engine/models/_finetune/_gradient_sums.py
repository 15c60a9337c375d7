"""Adds up the ranks' gradients."""

from collections.abc import Iterator, Mapping

import numpy as np

from ....tensor_io._mpi import Ranks
from ..._core import Tensor, tensor

_BUCKET_VALUES = 2**22  # small tensors travel together, since each message has a fixed cost


def add_up(ranks: Ranks, gradients: dict[str, Tensor], trained: Mapping[str, Tensor]) -> None:
    """Collective. A rank that had no records gives no gradients, but gets the sums too."""
    for names in _buckets(trained):
        ends = np.cumsum([trained[name].size for name in names])
        flat = np.zeros(ends[-1], np.float32)
        parts = {
            name: part.reshape(trained[name].shape)
            for name, part in zip(names, np.split(flat, ends[:-1]), strict=True)
        }
        for name in parts.keys() & gradients.keys():
            parts[name][...] = gradients.pop(name).numpy()
        ranks.add_up(flat)
        gradients |= {name: tensor(part, trained[name].device) for name, part in parts.items()}


def _buckets(trained: Mapping[str, Tensor]) -> Iterator[list[str]]:
    names, filled = [], 0
    for name, value in trained.items():
        if names and filled + value.size > _BUCKET_VALUES:
            yield names
            names, filled = [], 0
        names.append(name)
        filled += value.size
    yield names
