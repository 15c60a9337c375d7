"""An open checkpoint, and the one loader that fetches, maps and converts its tensors."""

from ._checkpoint import ByteProgress, Checkpoint, CheckpointInternals, Framework
from ._frameworks import as_array, describe_tensor, exporter, floating_dtype, read_only, torch_dtype
from ._slicing import read_indexed

__all__ = [
    "ByteProgress",
    "Checkpoint",
    "CheckpointInternals",
    "Framework",
    "as_array",
    "describe_tensor",
    "exporter",
    "floating_dtype",
    "read_indexed",
    "read_only",
    "torch_dtype",
]
