"""Fine-tuning, on the same definitions that generate."""

from ._functions import finetune, marked_records, merge_adapter
from ._reports import StepReport

__all__ = ["StepReport", "finetune", "marked_records", "merge_adapter"]
