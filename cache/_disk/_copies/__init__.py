"""Local copies: making them from whole files, and holding them by pins and leases."""

from ._filling import CHUNK_BYTES
from ._holding import all_holds, check_link, end_holds, forget_expired, lease_tree, pin_tree
from ._lanes import FILES_AT_ONCE
from ._temporary import TemporaryTree
from ._trees import Tree, TreePlan, check_names, is_file_name, is_intact, provide_tree

__all__ = [
    "CHUNK_BYTES",
    "FILES_AT_ONCE",
    "TemporaryTree",
    "Tree",
    "TreePlan",
    "all_holds",
    "check_link",
    "check_names",
    "end_holds",
    "forget_expired",
    "is_file_name",
    "is_intact",
    "lease_tree",
    "pin_tree",
    "provide_tree",
]
