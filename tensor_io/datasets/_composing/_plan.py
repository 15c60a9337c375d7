"""What the parts of a pipeline share. Each gives a sequence of items, whatever the workers.

An item carries a mark, from which its node can go on after it. It also carries the maps that are
still to be applied to it, so that a rank does not transform what only other ranks will see.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ..._validation import DamageError, expect
from .._order import Share
from .._pipeline import Dropped, Finisher, Pool, Step, describe_origin, portable, run_steps

if TYPE_CHECKING:
    from ._sources import SourceReader

_BLOCK_ITEMS = 256  # sent to a worker at once, after a start with fewer


class Item(NamedTuple):
    value: Any
    origin: tuple[int, ...]  # its source's number and its origin there, then its offset if packed
    pending: tuple[int, ...]  # the nodes whose steps it has yet to go through
    mark: Any


class Order(NamedTuple):
    seed: int
    shuffle: bool
    shuffle_bytes: int | None
    epoch: int


class Counting(NamedTuple):
    """What the arithmetic on a pipeline with no filter or packer starts from."""

    lengths: list[int]  # by source
    phase: float | None  # of a rank, which reads all of those; None where a mix's weights decide


class Part(NamedTuple):
    """What one rank reads."""

    shares: list[Share]  # by source
    counting: Counting | None


class Plan:
    """A pipeline's nodes by number, with a reader for each source. One node may occur twice."""

    def __init__(self, *, epoch_aware: bool, epoch_samples: int | None, sharing_ranks: int) -> None:
        self.steps: list[tuple[Step, ...]] = []
        self.finishers: list[Finisher] = []  # for each of `steps`, what counts its errors
        self.sources: list[SourceReader] = []
        self.epoch_aware, self.epoch_samples = epoch_aware, epoch_samples
        self.sharing_ranks = sharing_ranks  # how many divide the sources among them

    def add_steps(self, finish: Finisher) -> tuple[int, ...]:
        if not finish.steps:
            return ()
        self.steps.append(finish.steps)
        self.finishers.append(finish)
        return (len(self.steps) - 1,)

    def apply(
        self, order: Order, value: Any, origin: tuple[int, ...], pending: Iterable[int]
    ) -> Any:
        """The value after its pending steps, or Dropped and the number of the steps."""
        if type(value) is Dropped:
            return value
        describe = partial(self._describe, origin, value)
        for number in pending:
            value = run_steps(
                self.steps[number], value, (order.seed, order.epoch, *origin, number), describe
            )
            if type(value) is Dropped:
                return value._replace(steps=number)
        return value

    def _describe(self, origin: tuple[int, ...], first_value: object, *_: object) -> str:
        sample = describe_origin(self.sources[origin[0]].catalog, origin[1], first_value)
        return sample if len(origin) == 2 else f"the packed row that starts in {sample}"

    def note(self, dropped: Dropped) -> None:
        if dropped.error:
            self.finishers[dropped.steps].note_skipped([dropped.error])

    def apply_to_block(
        self, order: Order, block: list[tuple]
    ) -> tuple[list[Any], Exception | None]:
        """The results up to the first error, and that error."""
        results = []
        try:
            for job in block:
                results.append(self.apply(order, *job))
        except Exception as error:
            return results, portable(error)
        return results, None


class Run(NamedTuple):
    """One pass over a pipeline."""

    plan: Plan
    order: Order
    pool: Pool
    part: Part | None = None  # None for the whole sequence

    def applied(self, items: Iterator[Item]) -> Iterator[tuple[Item, Any]]:
        """Each item that its pending steps do not drop, with what they make of it."""
        for item, value in self._in_workers(items) if self.pool.is_parallel else self._here(items):
            if type(value) is Dropped:
                self.plan.note(value)
            else:
                yield item, value

    def _here(self, items: Iterator[Item]) -> Iterator[tuple[Item, Any]]:
        apply, order = self.plan.apply, self.order
        return ((item, apply(order, *item[:3])) for item in items)

    def _in_workers(self, items: Iterator[Item]) -> Iterator[tuple[Item, Any]]:
        jobs = ((block, (False, [item[:3] for item in block])) for block in _blocks(items))
        for block, (results, error) in self.pool.map(jobs):
            yield from zip(block, results, strict=False)
            if error is not None:
                raise error


def _blocks(items: Iterator[Item]) -> Iterator[list[Item]]:
    for doubling in itertools.count(2):
        block: list[Item] = []
        try:
            block.extend(itertools.islice(items, min(_BLOCK_ITEMS, 1 << min(doubling, 16))))
        except Exception:
            yield block  # what came before the error
            raise
        if not block:
            return
        yield block


class Reader(ABC):
    """A node, as one loader reads it. A mark of None is the start of an epoch, or of a share."""

    @abstractmethod
    def items(self, run: Run, mark: Any) -> Generator[Item]: ...

    @abstractmethod
    def taken(self, mark: Any) -> list[int]:
        """How many samples of each of its sources have been used, wholly or in part."""

    def length(self, counting: Counting) -> int:
        """How many items it gives. Only for a node that `keeps_count`, as is `mark_after`."""
        raise NotImplementedError

    def mark_after(self, count: int, counting: Counting) -> Any:
        raise NotImplementedError

    @abstractmethod
    def save(self, order: Order | None, mark: Any) -> Any:
        """The mark as JSON, with what it refers to. One in a share goes without `order`."""

    @abstractmethod
    def load(self, saved: Any, *, in_share: bool, check_versions: bool) -> Any:
        """The mark that `save` was given. Raises DamageError or a ValueError."""


class Node(ABC):
    """A description of a pipeline, which may be pickled if its functions can."""

    keeps_count: bool  # its length follows from its sources' lengths

    @abstractmethod
    def reader(self, plan: Plan) -> Reader: ...

    @abstractmethod
    def finishers(self) -> list[Finisher]: ...


def require_same(saved: Any, key: str, now: object) -> Mapping[str, Any]:
    if (before := expect(saved, Mapping, "a part of it").get(key)) != now:
        raise ValueError(
            f"the state is of another pipeline: its {key} is {before!r:.80}, and here it is {now}; "
            "build the same pipeline, or start the epoch anew with set_epoch"
        )
    return saved


def counts_in(saved: Any, length: int) -> list[int]:
    if type(saved) is not list or len(saved) != length:
        raise DamageError(f"{saved!r:.60} is not a count for each of {length} sources")
    if not all(type(count) is int and 0 <= count < 2**53 for count in saved):
        raise DamageError("a source's count is not one")
    return saved.copy()
