"""PyTorch's formats, and the pickle interpreter that reads them without running their code."""

from ._archive import read_archive
from ._distributed import read_manifest

__all__ = ["read_archive", "read_manifest"]
