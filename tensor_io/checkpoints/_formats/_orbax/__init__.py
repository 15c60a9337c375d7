"""Orbax's folders. TensorStore cannot read through the cache, so its two formats are read here."""

from ._trees import read_aggregate, read_step, read_tree_folder

__all__ = ["read_aggregate", "read_step", "read_tree_folder"]
