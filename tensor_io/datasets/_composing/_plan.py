"""The parts of a pipeline. Each gives one sequence of items, whatever the ranks and workers.

An item carries a mark, from which its node can go on after it. It also carries the maps that are
still to be applied to it, so that a rank does not transform what only other ranks will see.
"""

import heapq
import itertools
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._validation import DamageError, expect, require
from .._pipeline import Dropped, Finisher, Loader, Pool, Step, describe_origin, portable, run_steps
from .._shards import ChunkCatalog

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


class Plan:
    """A pipeline's nodes by number, with a reader for each source. One node may occur twice."""

    def __init__(self, *, epoch_aware: bool) -> None:
        self.steps: list[tuple[Step, ...]] = []
        self.finishers: list[Finisher] = []  # for each of `steps`, what counts its errors
        self.catalogs: list[ChunkCatalog] = []
        self.epoch_aware = epoch_aware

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
        describe = partial(self._describe, origin, value)
        for number in pending:
            value = run_steps(
                self.steps[number], value, (order.seed, order.epoch, *origin, number), describe
            )
            if type(value) is Dropped:
                return value._replace(steps=number)
        return value

    def _describe(self, origin: tuple[int, ...], first_value: object, *_: object) -> str:
        sample = describe_origin(self.catalogs[origin[0]], origin[1], first_value)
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
    """A node, as one loader reads it. A mark of None is the start of an epoch."""

    @abstractmethod
    def items(self, run: Run, mark: Any) -> Generator[Item]: ...

    @abstractmethod
    def save(self, order: Order, mark: Any) -> Any:
        """The mark as JSON, with what it refers to."""

    @abstractmethod
    def load(self, saved: Any, *, check_versions: bool) -> Any:
        """The mark that `save` was given. Raises DamageError or a ValueError."""


class Node(ABC):
    """A description of a pipeline, which may be pickled if its functions can."""

    @abstractmethod
    def reader(self, plan: Plan) -> Reader: ...

    @abstractmethod
    def finishers(self) -> list[Finisher]: ...


def _require_same(saved: Any, key: str, now: object) -> Mapping[str, Any]:
    if (before := expect(saved, Mapping, "a part of it").get(key)) != now:
        raise ValueError(
            f"the state is of another pipeline: its {key} is {before!r:.80}, and here it is {now}; "
            "build the same pipeline, or start the epoch anew with set_epoch"
        )
    return saved


class Source(Node):
    def __init__(self, catalog: ChunkCatalog, finish: Finisher) -> None:
        self._catalog, self._finish = catalog, finish

    def reader(self, plan: Plan) -> Reader:
        return _SourceReader(plan, self._catalog, self._finish)

    def finishers(self) -> list[Finisher]:
        return [self._finish]


class _SourceReader(Reader):
    """Its mark is a function that gives a single rank's position, since few marks are ever used."""

    def __init__(self, plan: Plan, catalog: ChunkCatalog, finish: Finisher) -> None:
        self._number, self._pending, self._finish = (
            len(plan.catalogs),
            plan.add_steps(finish),
            finish,
        )
        plan.catalogs.append(catalog)
        self._loader = Loader(
            catalog, finish, list, batch_size=1, shuffle=True, seed=0, rank=0, world_size=1,
            drop_last=False, shuffle_bytes=None, epoch_aware=plan.epoch_aware,
        )  # fmt: skip

    def _position(self, order: Order, mark: Any) -> Any:
        # The first source has the order that it would have alone, and no two have the same.
        seed = order.seed + (self._number << 64)
        return mark() if mark else self._loader._start_of(order._replace(seed=seed))

    def items(self, run: Run, mark: Any) -> Generator[Item]:
        number, pending, finish = self._number, self._pending, self._finish
        with closing(self._loader._samples_from(self._position(run.order, mark))) as samples:
            for sample, origin, after in samples:
                if finish.admits(sample):
                    yield Item(finish.select(sample), (number, origin), pending, after)

    def save(self, order: Order, mark: Any) -> Any:
        return self._loader._saved(self._position(order, mark))

    def load(self, saved: Any, *, check_versions: bool) -> Any:
        _require_same(saved, "format", "millpond.loader")
        self._loader._catalog, position = self._loader._parsed(saved, check_versions=check_versions)
        if not position.place:
            raise DamageError("a source has no place")
        return partial(position.for_ranks, 1)


class Steps(Node):
    """Maps and filters."""

    def __init__(self, inner: Node, step: Step) -> None:
        self._inner, self._finish = inner, Finisher(skips=False, columns=None, steps=(step,))

    def reader(self, plan: Plan) -> Reader:
        inner = self._inner.reader(plan)
        return _StepsReader(inner, plan.add_steps(self._finish), self._finish.steps[0].is_filter)

    def finishers(self) -> list[Finisher]:
        return [*self._inner.finishers(), self._finish]


class _StepsReader(Reader):
    def __init__(self, inner: Reader, pending: tuple[int, ...], filters: bool) -> None:
        self._inner, self._pending, self._filters = inner, pending, filters

    def items(self, run: Run, mark: Any) -> Generator[Item]:
        with closing(self._inner.items(run, mark)) as inner:
            own = self._pending
            items = (Item(value, origin, pending + own, at) for value, origin, pending, at in inner)
            if self._filters:
                items = (Item(value, it.origin, (), it.mark) for it, value in run.applied(items))
            yield from items

    def save(self, order: Order, mark: Any) -> Any:
        return self._inner.save(order, mark)

    def load(self, saved: Any, *, check_versions: bool) -> Any:
        return self._inner.load(saved, check_versions=check_versions)


class Pack(Node):
    def __init__(self, inner: Node, field: str, length: int) -> None:
        self._inner = Steps(inner, Step(partial(_flat_array, field)))
        self._field, self._length = field, length

    def reader(self, plan: Plan) -> Reader:
        return _PackReader(self._inner.reader(plan), self._field, self._length)

    def finishers(self) -> list[Finisher]:
        return self._inner.finishers()


def _flat_array(field: str, sample: Any) -> np.ndarray:
    if not isinstance(sample, Mapping) or field not in sample:
        has = list(sample) if isinstance(sample, Mapping) else f"the type {type(sample).__name__}"
        raise ValueError(f"there is no field {field!r} to pack; the sample has {has}")
    values = np.asarray(sample[field])
    if values.ndim != 1 or values.dtype.kind not in "biuf":
        raise ValueError(f"{field!r} is not a flat list of numbers; tokenize it with map first")
    return values


class _PackReader(Reader):
    """Its mark is the inner mark before a sample, and how much of that sample has been used.

    So the state holds no tokens, and resuming transforms that one sample again.
    """

    def __init__(self, inner: Reader, field: str, length: int) -> None:
        self._inner, self._field, self._length = inner, field, length

    def items(self, run: Run, mark: Any) -> Generator[Item]:
        before, used = mark or (None, 0)
        parts, missing, origin = [], self._length, ()
        with closing(self._inner.items(run, before)) as inner:
            for item, values in run.applied(inner):
                while used < len(values):
                    origin = origin if parts else (*item.origin, used)
                    parts.append(part := values[used : used + missing])
                    used, missing = used + len(part), missing - len(part)
                    if not missing:
                        after = (before, used) if used < len(values) else (item.mark, 0)
                        yield Item({self._field: np.concatenate(parts)}, origin, (), after)
                        parts, missing = [], self._length
                before, used = item.mark, 0

    def save(self, order: Order, mark: Any) -> Any:
        before, used = mark or (None, 0)
        return {"pack": self._field, "used": used, "of": self._inner.save(order, before)}

    def load(self, saved: Any, *, check_versions: bool) -> Any:
        used = require(_require_same(saved, "pack", self._field), "used", int)
        if used < 0:
            raise DamageError(f"{used} is not a count")
        return self._inner.load(require(saved, "of"), check_versions=check_versions), used


class Mix(Node):
    def __init__(self, inners: Sequence[Node], shares: Sequence[float]) -> None:
        self._inners, self._shares = inners, list(shares)

    def reader(self, plan: Plan) -> Reader:
        return _MixReader([inner.reader(plan) for inner in self._inners], self._shares)

    def finishers(self) -> list[Finisher]:
        return [finish for inner in self._inners for finish in inner.finishers()]


class _MixReader(Reader):
    """Each source is due at even intervals. Its mark is each source's count and mark."""

    def __init__(self, inners: list[Reader], shares: list[float]) -> None:
        self._inners, self._shares = inners, shares

    def _parts(self, mark: Any) -> list[tuple[int, Any]]:
        return list(mark or [(0, None)] * len(self._inners))

    def items(self, run: Run, mark: Any) -> Generator[Item]:
        parts, shares = self._parts(mark), self._shares
        due = [((parts[at][0] + 0.5) / share, at) for at, share in enumerate(shares) if share]
        heapq.heapify(due)
        with ExitStack() as stack:
            sources = [
                stack.enter_context(closing(inner.items(run, own)))
                for inner, (_, own) in zip(self._inners, parts, strict=True)
            ]
            while item := next(sources[at := due[0][1]], None):
                parts[at] = (count := parts[at][0] + 1), item.mark
                heapq.heapreplace(due, ((count + 0.5) / shares[at], at))
                yield Item(item.value, item.origin, item.pending, tuple(parts))

    def save(self, order: Order, mark: Any) -> Any:
        parts = self._parts(mark)
        saved = [it.save(order, own) for it, (_, own) in zip(self._inners, parts, strict=True)]
        return {"mix": self._shares.copy(), "counts": [count for count, _ in parts], "of": saved}

    def load(self, saved: Any, *, check_versions: bool) -> Any:
        _require_same(saved, "mix", self._shares)
        counts, parts = require(saved, "counts", list), require(saved, "of", list)
        if not len(counts) == len(parts) == len(self._inners):
            raise DamageError("a mix has lost a source")
        if not all(type(count) is int and 0 <= count < 2**53 for count in counts):
            raise DamageError("a source's count is not one")
        loaded = (
            it.load(own, check_versions=check_versions)
            for it, own in zip(self._inners, parts, strict=True)
        )
        return tuple(zip(counts, loaded, strict=True))
