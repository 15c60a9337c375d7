"""The choices that decide what a fine-tuning run computes."""

import math
from dataclasses import dataclass

SCHEDULES = ("constant", "linear", "cosine")


def option(field: str) -> str:
    return "--" + field.replace("_", "-")


@dataclass(frozen=True, slots=True, kw_only=True)
class Recipe:
    """A run resumes only under the recipe it began with. Fields are named as the options are."""

    full: bool = False
    rank: int = 8
    alpha: float = 16.0
    targets: tuple[str, ...] = ()  # none: every projection
    field: str | None = None
    batch_size: int = 4
    max_length: int = 512  # tokens
    learning_rate: float = 2e-4
    schedule: str = "constant"
    warmup_steps: int = 0
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0  # 0: no clipping
    shuffle: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        floors = {"rank": 1, "batch_size": 1, "max_length": 2, "warmup_steps": 0, "seed": 0}
        for name, floor in (floors | {"weight_decay": 0, "max_grad_norm": 0}).items():
            if not floor <= (value := getattr(self, name)) < math.inf:
                raise ValueError(f"{option(name)} is {value}; set it to {floor} or more")
        for name in ("alpha", "learning_rate"):
            if not 0 < (value := getattr(self, name)) < math.inf:
                raise ValueError(f"{option(name)} is {value}; set it above 0")
        if self.schedule not in SCHEDULES:
            raise ValueError(f"--schedule is {self.schedule!r}; use {', '.join(SCHEDULES)}")
