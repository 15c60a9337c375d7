"""Fine-tuning, on the same definitions that generate."""

from ._recipe import Recipe
from ._run import TrainingRun, follow

__all__ = ["Recipe", "TrainingRun", "follow"]
