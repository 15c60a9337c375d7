"""Checkpoints and datasets, read lazily through the cache."""

import importlib
from typing import TYPE_CHECKING

from ._errors import FormatError

if TYPE_CHECKING:
    from .checkpoints._layout import Placeholder, TensorSpec
    from .checkpoints._loading import Checkpoint
    from .checkpoints._opening import open_checkpoint
    from .checkpoints._saving import CheckpointManager, save_checkpoint
    from .datasets import (
        BatchSampler,
        DamagedRecordError,
        Dataset,
        DatasetChangedError,
        Loader,
        Pipeline,
        RandomAccessWarning,
        collate_samples,
        mix,
        open_dataset,
    )

__all__ = [
    "BatchSampler",
    "Checkpoint",
    "CheckpointManager",
    "DamagedRecordError",
    "Dataset",
    "DatasetChangedError",
    "FormatError",
    "Loader",
    "Pipeline",
    "Placeholder",
    "RandomAccessWarning",
    "TensorSpec",
    "collate_samples",
    "mix",
    "open_checkpoint",
    "open_dataset",
    "save_checkpoint",
]

# Each name is imported on first use, so that checkpoints and datasets cost each other nothing.
_CHECKPOINT_HOMES = {
    "Checkpoint": ".checkpoints._loading",
    "CheckpointManager": ".checkpoints._saving",
    "Placeholder": ".checkpoints._layout",
    "TensorSpec": ".checkpoints._layout",
    "open_checkpoint": ".checkpoints._opening",
    "save_checkpoint": ".checkpoints._saving",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(
        importlib.import_module(_CHECKPOINT_HOMES.get(name, ".datasets"), __name__), name
    )


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
