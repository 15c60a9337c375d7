"""PyTorch's formats, and the pickle interpreter that reads them without running their code."""

from ._archive import read_archive
from ._distributed import read_distributed
from ._legacy import read_legacy

__all__ = ["read_archive", "read_distributed", "read_legacy"]
