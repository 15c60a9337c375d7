"""Sources that take turns at even intervals."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from typing import Any

from ..._validation import DamageError, require
from .._pipeline import Finisher
from ._plan import Counting, Item, Node, Order, Plan, Reader, Run, counts_in, require_same

_MIDWAY = 0.5


class Mix(Node):
    def __init__(self, inners: Sequence[Node], shares: Sequence[float]) -> None:
        self._inners, self._shares = inners, list(shares)
        self.keeps_count = all(inner.keeps_count for inner in inners)

    def reader(self, plan: Plan) -> Reader:
        return _MixReader([inner.reader(plan) for inner in self._inners], self._shares)

    def finishers(self) -> list[Finisher]:
        return [finish for inner in self._inners for finish in inner.finishers()]


class _Turns:
    """Sample `n` of a source is due at the time `(n + phase) / rate`."""

    def __init__(self, rates: Sequence[float], phase: float, counts: Sequence[int]) -> None:
        self._rates, self._phase, self.counts = rates, phase, list(counts)
        self._due = [self.time_of(at, counts[at]) for at, rate in enumerate(rates) if rate]
        heapq.heapify(self._due)

    def time_of(self, source: int, count: int) -> tuple[float, int]:
        return (count + self._phase) / self._rates[source], source

    def take(self) -> int:
        source = self._due[0][1]
        self.counts[source] += 1
        heapq.heapreplace(self._due, self.time_of(source, self.counts[source]))
        return source


class _MixReader(Reader):
    """Its mark is each source's count and mark."""

    def __init__(self, inners: list[Reader], shares: list[float]) -> None:
        self._inners, self._shares = inners, shares

    def _parts(self, mark: Any) -> list[tuple[int, Any]]:
        return list(mark or [(0, None)] * len(self._inners))

    def _pace(self, counting: Counting | None) -> tuple[Sequence[float], float]:
        """The rates and the phase. In a rank's part the shares are settled, and all is read."""
        if counting is None or counting.phase is None:
            return self._shares, _MIDWAY
        return [inner.length(counting) for inner in self._inners], counting.phase

    def items(self, run: Run, mark: Any) -> Generator[Item]:
        parts, (rates, phase) = self._parts(mark), self._pace(run.part and run.part.counting)
        turns = _Turns(rates, phase, [count for count, _ in parts])
        with ExitStack() as stack:
            sources = [
                stack.enter_context(closing(inner.items(run, own)))
                for inner, (_, own) in zip(self._inners, parts, strict=True)
            ]
            while item := next(sources[at := turns.take()], None):
                parts[at] = turns.counts[at], item.mark
                yield Item(item.value, item.origin, item.pending, tuple(parts))

    def taken(self, mark: Any) -> list[int]:
        parts = zip(self._inners, self._parts(mark), strict=True)
        return [count for inner, (_, own) in parts for count in inner.taken(own)]

    def length(self, counting: Counting) -> int:
        lengths = [inner.length(counting) for inner in self._inners]
        if counting.phase is not None:
            return sum(lengths)
        turns = _Turns(self._shares, _MIDWAY, lengths)
        sources = [at for at, share in enumerate(self._shares) if share]
        end = min(turns.time_of(at, lengths[at]) for at in sources)
        return sum(
            bisect_left(range(lengths[at]), end, key=lambda count: turns.time_of(at, count))
            for at in sources
        )

    def mark_after(self, count: int, counting: Counting) -> Any:
        if not count:
            return None
        rates, phase = self._pace(counting)
        # Start from counts that are surely not too high, and take the last few turns.
        time = (count - len(rates)) / math.fsum(rates)
        turns = _Turns(rates, phase, [max(0, int(time * rate) - 1) for rate in rates])
        for _ in range(count - sum(turns.counts)):
            turns.take()
        parts = zip(self._inners, turns.counts, strict=True)
        return tuple((own, inner.mark_after(own, counting)) for inner, own in parts)

    def save(self, order: Order | None, mark: Any) -> Any:
        parts = self._parts(mark)
        saved = [it.save(order, own) for it, (_, own) in zip(self._inners, parts, strict=True)]
        return {"mix": self._shares.copy(), "counts": [count for count, _ in parts], "of": saved}

    def load(self, saved: Any, *, in_share: bool, check_versions: bool) -> Any:
        require_same(saved, "mix", self._shares)
        counts = counts_in(require(saved, "counts"), len(self._inners))
        if len(parts := require(saved, "of", list)) != len(self._inners):
            raise DamageError("a mix has lost a source")
        loaded = (
            it.load(own, in_share=in_share, check_versions=check_versions)
            for it, own in zip(self._inners, parts, strict=True)
        )
        return tuple(zip(counts, loaded, strict=True))
