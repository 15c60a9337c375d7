"""The last steps for a sample: the rule for damage, the choice of fields, and the transform."""

import logging
import multiprocessing
import multiprocessing.context
from collections.abc import Callable, Iterable
from typing import Any

from .._errors import DamagedRecordError
from .._shards import Sample
from ._stream import Broken

_log = logging.getLogger("millpond.datasets")


class SkipCounter:
    """Counts for this process and, after `share`, for the worker processes that it starts."""

    def __init__(self) -> None:
        self._own = 0
        self._shared: Any = None

    def share(self) -> None:
        self._shared = self._shared or multiprocessing.get_context("spawn").Value("q")

    def add(self) -> None:
        if self._shared is None:
            self._own += 1
            return
        with self._shared.get_lock():
            self._shared.value += 1

    @property
    def value(self) -> int:
        return self._own + (0 if self._shared is None else self._shared.value)

    def __getstate__(self) -> dict[str, Any]:
        if multiprocessing.context.get_spawning_popen():
            return vars(self)
        return {"_own": self.value, "_shared": None}


class Finisher:
    def __init__(
        self, *, skips: bool, columns: list[str] | None, transform: Callable[[Sample], Any] | None
    ) -> None:
        self.skips, self.skipped = skips, SkipCounter()
        self._columns, self._transform = columns, transform

    def __call__(self, found: Iterable[Sample | Broken], *, may_skip: bool = True) -> list[Any]:
        samples = []
        for sample in found:
            if not isinstance(sample, Broken):
                samples.append(sample)
            elif self.skips and may_skip:
                self.skipped.add()
                _log.warning("skipped: %s", _describe(sample))
            else:
                advice = (
                    ""
                    if self.skips
                    else '. To skip such records, use on_damage="skip" (--skip-damaged)'
                )
                raise DamagedRecordError(_describe(sample) + advice)
        if self._columns:
            samples = [self._select(sample, self._columns) for sample in samples]
        return list(map(self._transform, samples)) if self._transform else samples

    @staticmethod
    def _select(sample: Sample, columns: list[str]) -> Sample:
        if selected := {name: sample[name] for name in columns if name in sample}:
            return selected
        raise ValueError(f"a sample has none of the columns {columns}; it has {list(sample)}")


def _describe(broken: Broken) -> str:
    shard, (offset, reason, _) = broken
    return f"{shard.blob.url} has a damaged record at {shard.describe_offset(offset)}: {reason}"
