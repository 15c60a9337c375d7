"""The last steps for a sample: the rule for damage, the choice of fields, and the transforms."""

import copy
import logging
import multiprocessing
import multiprocessing.context
from collections.abc import Iterable
from typing import Any

from .._errors import DamagedRecordError
from .._shards import ChunkCatalog, Sample
from ._steps import Dropped, Step, describe_origin, run_steps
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
    def __init__(self, *, skips: bool, columns: list[str] | None, steps: tuple[Step, ...]) -> None:
        self.skips_damage, self.skipped = skips, SkipCounter()
        self._columns, self.steps = columns, steps

    @property
    def skips(self) -> bool:
        return self.skips_damage or any(step.skips_errors for step in self.steps)

    def followed_by(self, *steps: Step) -> "Finisher":
        """It counts with the same counter."""
        longer = copy.copy(self)
        longer.steps += steps
        return longer

    def __call__(
        self,
        catalog: ChunkCatalog,
        found: Iterable[Sample | Broken],
        origins: list[int],
        epoch: tuple[int, int] = (0, 0),
        *,
        may_skip: bool = True,
    ) -> list[Any]:
        """`epoch` is a loader's seed and its epoch, from which the samples' seeds are made."""
        samples, origins = self.sound(found, origins, may_skip=may_skip)
        samples, errors = self.transform(catalog, samples, origins, epoch, may_skip=may_skip)
        self.note_skipped(errors)
        return samples

    def sound(
        self, found: Iterable[Sample | Broken], origins: list[int], *, may_skip: bool = True
    ) -> tuple[list[Any], list[int]]:
        """The samples that are not damaged, with the chosen fields, and their origins."""
        samples: list[Any] = list(found)
        if Broken in map(type, samples):
            kept = [at for at, it in enumerate(samples) if self.admits(it, may_skip=may_skip)]
            samples, origins = [samples[at] for at in kept], [origins[at] for at in kept]
        return list(map(self.select, samples)) if self._columns else samples, origins

    def admits(self, sample: Sample | Broken, *, may_skip: bool = True) -> bool:
        if not isinstance(sample, Broken):
            return True
        if self.skips_damage and may_skip:
            self.note_skipped([_describe(sample)])
            return False
        advice = '. To skip such records, use on_damage="skip" (--skip-damaged)'
        raise DamagedRecordError(_describe(sample) + ("" if self.skips_damage else advice))

    def select(self, sample: Any) -> Sample:
        if not (columns := self._columns):
            return sample
        if selected := {name: sample[name] for name in columns if name in sample}:
            return selected
        raise ValueError(f"a sample has none of the columns {columns}; it has {list(sample)}")

    def transform(
        self,
        catalog: ChunkCatalog,
        samples: list[Any],
        origins: list[int],
        epoch: tuple[int, int],
        *,
        may_skip: bool = True,
    ) -> tuple[list[Any], list[str]]:
        """The results, and the errors that were skipped. It may run in a worker."""
        if not (steps := self.steps):
            return samples, []
        if not may_skip:
            steps = [step._replace(skips_errors=False) for step in steps]

        def describe(identity: tuple[int, ...], sample: object) -> str:
            return describe_origin(catalog, identity[-1], sample)

        results = [
            run_steps(steps, sample, (*epoch, origin), describe)
            for sample, origin in zip(samples, origins, strict=True)
        ]
        errors = [str(each.error) for each in results if type(each) is Dropped]
        return [
            each for each in results if type(each) is not Dropped
        ] if errors else results, errors

    def note_skipped(self, reasons: Iterable[str]) -> None:
        for reason in reasons:
            self.skipped.add()
            _log.warning("skipped: %s", reason)


def _describe(broken: Broken) -> str:
    shard, (offset, reason, _) = broken
    return f"{shard.blob.url} has a damaged record at {shard.describe_offset(offset)}: {reason}"
