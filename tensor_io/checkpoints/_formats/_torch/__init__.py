"""PyTorch's formats, and the pickle interpreter that reads them without running their code."""

from ._archive import read_archive
from ._distributed import DistributedContents, read_distributed, read_ranks
from ._legacy import read_legacy
from ._tar import read_tar

__all__ = [
    "DistributedContents",
    "read_archive",
    "read_distributed",
    "read_legacy",
    "read_ranks",
    "read_tar",
]
