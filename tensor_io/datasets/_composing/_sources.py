"""A dataset as the start of a pipeline."""

from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import Any

from ..._validation import DamageError
from .._order import Order as WindowOrder
from .._order import count_in
from .._pipeline import Dropped, Finisher, Loader
from .._shards import ChunkCatalog
from ._plan import Counting, Item, Node, Order, Plan, Reader, Run, require_same


class Source(Node):
    keeps_count = True

    def __init__(self, catalog: ChunkCatalog, finish: Finisher) -> None:
        self._catalog, self._finish = catalog, finish

    def reader(self, plan: Plan) -> Reader:
        return SourceReader(plan, self._catalog, self._finish)

    def finishers(self) -> list[Finisher]:
        return [self._finish]


class SourceReader(Reader):
    """In a share, its mark is a count. Otherwise it is a function that gives a single rank's
    position, since few marks are ever used.
    """

    def __init__(self, plan: Plan, catalog: ChunkCatalog, finish: Finisher) -> None:
        self._number, self._pending = len(plan.sources), plan.add_steps(finish)
        self._finish = finish
        plan.sources.append(self)
        self._loader = Loader(
            catalog, finish, list, batch_size=1, shuffle=True, seed=0, rank=0,
            world_size=plan.sharing_ranks, drop_last=False, shuffle_bytes=None,
            epoch_aware=plan.epoch_aware,
        )  # fmt: skip

    @property
    def catalog(self) -> ChunkCatalog:
        return self._loader._catalog

    def window_order(self, order: Order) -> WindowOrder:
        return self._loader._order(self._position(order, None))

    def _position(self, order: Order, mark: Any) -> Any:
        # The first source has the order that it would have alone, and no two have the same.
        seed = order.seed + (self._number << 64)
        return mark() if mark else self._loader._start_of(order._replace(seed=seed))

    def items(self, run: Run, mark: Any) -> Generator[Item]:
        if run.part:
            return self._items_of_share(run, mark or 0)
        return self._all_items(self._position(run.order, mark))

    def _all_items(self, position: Any) -> Generator[Item]:
        number, pending, finish = self._number, self._pending, self._finish
        with closing(self._loader._samples_from(position)) as samples:
            for sample, origin, after in samples:
                if finish.admits(sample):
                    yield Item(finish.select(sample), (number, origin), pending, after)

    def _items_of_share(self, run: Run, taken: int) -> Generator[Item]:
        assert run.part
        number, pending, finish = self._number, self._pending, self._finish
        share, order = run.part.shares[number], self.window_order(run.order)
        with closing(self._loader._samples_in(order, share, taken)) as samples:
            for after, (sample, origin) in enumerate(samples, taken + 1):
                if finish.admits(sample):
                    yield Item(finish.select(sample), (number, origin), pending, after)
                elif run.part.counting:  # other ranks count on its place
                    yield Item(Dropped(), (number, origin), pending, after)

    def taken(self, mark: Any) -> list[int]:
        return [mark().stages[-1].long if isinstance(mark, partial) else mark or 0]

    def length(self, counting: Counting) -> int:
        return counting.lengths[self._number]

    def mark_after(self, count: int, counting: Counting) -> Any:
        return count

    def describe(self) -> dict[str, Any]:
        return self._loader._described()

    def require_described(self, saved: Any, *, check_versions: bool) -> None:
        self._loader._require_described(saved, check_versions=check_versions)

    def save(self, order: Order | None, mark: Any) -> Any:
        return self._loader._saved(self._position(order, mark)) if order else mark or 0

    def load(self, saved: Any, *, in_share: bool, check_versions: bool) -> Any:
        if in_share:
            return count_in(saved)
        require_same(saved, "format", "millpond.loader")
        position = self._loader._adopt(saved, check_versions=check_versions)
        if not position.place:
            raise DamageError("a source has no place")
        return partial(position.for_ranks, 1)
