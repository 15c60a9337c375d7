"""Lists of numbers, joined and cut to one length."""

from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._validation import require
from .._order import count_in
from .._pipeline import Finisher, Step
from ._plan import Item, Node, Order, Plan, Reader, Run, counts_in, require_same
from ._steps import Steps


class Pack(Node):
    keeps_count = False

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


class _Mark(NamedTuple):
    """It holds no tokens: resuming transforms the one sample again."""

    before: Any  # the inner mark before a sample
    used: int  # of that sample
    taken: Callable[[], list[int]]  # of each source, counting that sample if any of it is used


class _PackReader(Reader):
    def __init__(self, inner: Reader, field: str, length: int) -> None:
        self._inner, self._field, self._length = inner, field, length
        self._start = _Mark(None, 0, partial(inner.taken, None))

    def items(self, run: Run, mark: Any) -> Generator[Item]:
        before, used, _ = mark or self._start
        parts, missing, origin = [], self._length, ()
        with closing(self._inner.items(run, before)) as inner:
            for item, values in run.applied(inner):
                while used < len(values):
                    origin = origin if parts else (*item.origin, used)
                    parts.append(part := values[used : used + missing])
                    used, missing = used + len(part), missing - len(part)
                    if not missing:
                        place = (before, used) if used < len(values) else (item.mark, 0)
                        after = _Mark(*place, partial(self._inner.taken, item.mark))
                        yield Item({self._field: np.concatenate(parts)}, origin, (), after)
                        parts, missing = [], self._length
                before, used = item.mark, 0

    def taken(self, mark: Any) -> list[int]:
        return (mark or self._start).taken()

    def save(self, order: Order | None, mark: Any) -> Any:
        before, used, taken = mark or self._start
        inner = self._inner.save(order, before)
        return {"pack": self._field, "used": used, "taken": taken(), "of": inner}

    def load(self, saved: Any, *, in_share: bool, check_versions: bool) -> Any:
        used = count_in(require(require_same(saved, "pack", self._field), "used"))
        inner = require(saved, "of")
        before = self._inner.load(inner, in_share=in_share, check_versions=check_versions)
        taken = counts_in(require(saved, "taken"), len(self._start.taken()))
        return _Mark(before, used, taken.copy)
