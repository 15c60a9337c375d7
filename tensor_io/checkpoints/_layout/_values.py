"""What a checkpoint says about its tensors, and about objects that it will not rebuild."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True, slots=True, kw_only=True)
class TensorSpec:
    """A tensor as `checkpoint[name]` returns it, known from the headers alone."""

    dtype: np.dtype
    shape: tuple[int, ...]
    stored_bytes: int  # of its elements in the file, before any zip compression
    quantization: str | None = None  # such as "Q4_K"; `dtype` is then float32

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True, slots=True, eq=False)
class Placeholder:
    """Stands for a pickled object whose class was never imported or called."""

    name: str  # such as "omegaconf.DictConfig"
    args: tuple[Any, ...] = field(default=(), repr=False, kw_only=True)
    state: Any = field(default=None, repr=False, kw_only=True)  # its attributes or items


def is_tensor_recipe(name: str) -> bool:
    """Whether a placeholder of this name is a kind of tensor that is not read, such as sparse."""
    return name.startswith(("torch._utils._rebuild", "torch._tensor._rebuild"))
