"""Maps and filters."""

from collections.abc import Generator
from contextlib import closing
from typing import Any

from .._pipeline import Finisher, Step
from ._plan import Counting, Item, Node, Order, Plan, Reader, Run


class Steps(Node):
    def __init__(self, inner: Node, step: Step) -> None:
        self._inner, self._finish = inner, Finisher(skips=False, columns=None, steps=(step,))
        self.keeps_count = inner.keeps_count and not step.is_filter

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

    def taken(self, mark: Any) -> list[int]:
        return self._inner.taken(mark)

    def length(self, counting: Counting) -> int:
        return self._inner.length(counting)

    def mark_after(self, count: int, counting: Counting) -> Any:
        return self._inner.mark_after(count, counting)

    def save(self, order: Order | None, mark: Any) -> Any:
        return self._inner.save(order, mark)

    def load(self, saved: Any, *, in_share: bool, check_versions: bool) -> Any:
        return self._inner.load(saved, in_share=in_share, check_versions=check_versions)
