"""The choices that decide what a fine-tuning run computes."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

SCHEDULES = ("constant", "linear", "cosine")
_COUNTS = {
    "rank": 1,
    "batch_size": 1,
    "accumulate": 1,
    "max_length": 2,
    "warmup_steps": 0,
    "seed": 0,
}


def require_count(name: str, value: Any, least: int = 1) -> None:
    if type(value) is not int or value < least:
        raise ValueError(f"`{name}` is {value!r}; set it to a whole number, {least} or more")


@dataclass(frozen=True, slots=True, kw_only=True)
class Recipe:
    """A run resumes only under the recipe it began with. Fields are named as the arguments are.

    A state that was saved before a field existed stands for its default.
    """

    full: bool = False
    adapter: str | None = None  # a digest of the one that training starts from
    rank: int = 8
    alpha: float = 16.0
    targets: tuple[str, ...] = ()  # none: every projection
    field: str | None = None
    chat: bool = False
    template_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    hold_out: float = 0  # a number of records, or below 1 their share
    batch_size: int = 4
    accumulate: int = 1
    pack: bool = False
    max_length: int = 512  # tokens
    learning_rate: float = 2e-4
    schedule: str = "constant"
    warmup_steps: int = 0
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0  # 0: no clipping
    shuffle: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        for name, least in _COUNTS.items():
            require_count(name, getattr(self, name), least)
        for name in ("weight_decay", "max_grad_norm", "hold_out"):
            if not 0 <= (value := getattr(self, name)) < math.inf:
                raise ValueError(f"`{name}` is {value}; set it to 0 or more")
        for name in ("alpha", "learning_rate"):
            if not 0 < (value := getattr(self, name)) < math.inf:
                raise ValueError(f"`{name}` is {value}; set it above 0")
        if self.hold_out > 1 and self.hold_out % 1:
            raise ValueError(
                f"`hold_out` is {self.hold_out}; give a number of records, or a share below 1"
            )
        if self.schedule not in SCHEDULES:
            raise ValueError(f"`schedule` is {self.schedule!r}; use {', '.join(SCHEDULES)}")
