"""Fills a saved nest with its tensors."""

import sys
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np

from .._layout import Box, Leaf, map_leaves, whole
from ._batches import Part, Reading, read_all
from ._frameworks import exporter, gpu_number


def restored(
    nest: Any,
    framework: str | None,
    reading: Reading,
    check: Callable[[Iterable[Part]], None],
    *,
    window_bytes: int,
) -> Any:
    if framework is not None:
        gpu_number(framework, None)  # refuses an unknown one before anything is fetched
    keys: dict[Leaf, str] = {}
    map_leaves(nest, lambda leaf: keys.setdefault(leaf, str(len(keys))))
    leaves = sorted(keys, key=_place_in_files)
    parts = {keys[leaf]: (leaf.entry, _box(leaf)) for leaf in leaves}
    check(parts.values())
    arrays = read_all(parts, reading, window_bytes=window_bytes)
    export = cache(lambda name: exporter(name, None))

    def tensor(leaf: Leaf, array: np.ndarray) -> Any:
        array = array.reshape(array.shape[len(leaf.index) :]) if leaf.index else array
        wanted = leaf.framework if framework is None or leaf.is_numpy_state else framework
        if wanted == "numpy":
            return array if array.flags.writeable else array.copy()
        exported = export(wanted)(array, leaf.name)
        if wanted == "jax" and leaf.key_algorithm:
            return sys.modules["jax"].random.wrap_key_data(exported, impl=leaf.key_algorithm)
        return exported

    tensors = {leaf: tensor(leaf, arrays.pop(key)) for leaf, key in keys.items()}
    return map_leaves(nest, tensors.__getitem__)


def _box(leaf: Leaf) -> Box:
    rest = leaf.entry.spec.shape[len(leaf.index) :]
    return (*(range(at, at + 1) for at in leaf.index), *whole(rest))


def _place_in_files(leaf: Leaf) -> tuple[str, int]:
    """Neighbours are read together, so that no block is wanted again after it has been passed."""
    spans = leaf.entry.spans(_box(leaf)) if leaf.entry.spec.size else ()
    return next(((blob.url, start) for blob, start, _ in spans), ("", 0))
