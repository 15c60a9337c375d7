"""What a fine-tuning run tells its caller."""

from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True, slots=True)
class StepReport:
    """One step. Step 0 has only the validation loss that a new run starts from."""

    step: int
    total_steps: int
    _: KW_ONLY
    loss: float | None = None  # None if the batch had nothing to learn from
    tokens: int = 0  # that counted in the loss
    learning_rate: float | None = None
    gradient_norm: float | None = None  # before clipping
    tokens_per_second: float | None = None  # of all that the model read
    validation_loss: float | None = None
    saved: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class FinetuneResult:
    """What one call of `finetune` did."""

    output: str
    steps: int  # those before a resume included
    resumed_from: int
    losses: list[float | None]
    validation_losses: dict[int, float]  # by step
    truncated_records: int
    seconds: float
