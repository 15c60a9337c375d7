"""From a list of samples to a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_SCALARS = (int, float, complex, np.number, np.bool_)


def collate_samples(samples: Sequence[Any]) -> Any:
    """Gather samples field by field. Numbers and numeric arrays of one shape stack into an array.

    Any other field is a list, with None for the samples that lack it. Samples may also be tuples,
    or bare values.
    """
    if all(type(sample) is dict or isinstance(sample, Mapping) for sample in samples):
        names = {name: None for sample in samples for name in sample}
        return {name: _stack([sample.get(name) for sample in samples]) for name in names}
    if all(isinstance(sample, tuple) and len(sample) == len(samples[0]) for sample in samples):
        return tuple(_stack(list(values)) for values in zip(*samples, strict=True))
    return _stack(list(samples))


def _stack(values: list[Any]) -> Any:
    if (leaves := _leaf_types(values)) is None:
        return values
    try:
        stacked = np.array(values)
    except (RuntimeError, TypeError, ValueError):  # ragged, or tensors that NumPy cannot hold
        return values
    rounded = leaves == {int} and stacked.dtype.kind == "f"  # integers that no one type holds
    return values if rounded or stacked.dtype.kind in "OSU" else stacked


def _leaf_types(values: list[Any]) -> set[type] | None:
    """The types inside any nested lists, provided that all are numbers or arrays."""
    for _ in range(32):
        types = set(map(type, values))
        if types and types <= {list, tuple}:
            if len(set(map(len, values))) > 1:
                return None
            values = [item for value in values for item in value]
            continue
        numeric = all(issubclass(kind, _SCALARS) or hasattr(kind, "__dlpack__") for kind in types)
        return types if numeric and types else None
    return None
