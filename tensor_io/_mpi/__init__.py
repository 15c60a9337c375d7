"""The ranks of an MPI job, as checkpoints, fine-tuning and the commands use them."""

from ._ranks import Ranks

__all__ = ["Ranks"]
