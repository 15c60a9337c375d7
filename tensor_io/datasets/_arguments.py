"""Checks on what callers pass."""

import operator
from typing import Any, NamedTuple, Self

from ...cache._base import parse_size

MAX_RANKS = 2**20


def whole_number(name: str, value: Any, *, at_least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; set it to a whole number") from None
    if number < at_least:
        raise ValueError(f"{name} is {value!r}; set it to {at_least} or more")
    return number


class LoaderOptions(NamedTuple):
    batch_size: int
    shuffle: bool
    seed: int
    rank: int
    world_size: int
    drop_last: bool
    shuffle_bytes: int | None
    epoch_aware: bool

    @classmethod
    def checked(cls, **given: Any) -> Self:
        for name, floor in {"batch_size": 1, "world_size": 1, "rank": 0, "seed": 0}.items():
            given[name] = whole_number(name, given[name], at_least=floor)
        for name in ("shuffle", "drop_last", "epoch_aware"):
            given[name] = bool(given[name])
        if given["shuffle_bytes"] is not None:
            size = parse_size(given["shuffle_bytes"], name="shuffle_bytes")
            given["shuffle_bytes"] = whole_number("shuffle_bytes", size, at_least=1)
        options = cls(**given)
        rank, world_size = options.rank, options.world_size
        if world_size > MAX_RANKS:
            raise ValueError(f"world_size is {world_size}; set it to {MAX_RANKS:,} or less")
        if rank >= world_size:
            raise ValueError(f"rank is {rank}; set it below world_size, which is {world_size}")
        return options
