"""Which experts are in memory: those that recent tokens have used most often.

Plain recency would do badly: every token visits the layers in order, so the experts that were
used longest ago are the next to be needed.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ....cache._base import CannotWaitError, ForkSafeLock, drop_pages, start_afresh_after_forks
from ._cold_spell import ColdSpell
from ._expert import Expert
from ._expert_book import HELD_BYTES, MISSED_BYTES, ROOM, Book

_HALF_LIFE_TOKENS = 24
_LARGEST_WEIGHT = 1e100
_STORE_COST = 8.0  # of a miss that goes to the store, in misses that the disk serves
_TRUSTED_GUESSES = 0.85  # a router's last choices are close calls, and half of those guesses fail

Compute = Callable[[list[int] | None], None]
Shortcut = Callable[[], int]


class ExpertCache:
    """Holds up to `room` bytes of experts, counting those that are on their way.

    Experts are numbered through all the layers. One caller is served at a time. Whatever cuts a
    call short, the next one first lets go of every expert that is not whole.
    """

    def __init__(
        self, layers: Sequence[Sequence[Expert]], *, chosen: int, require_open: Callable[[], None]
    ) -> None:
        """A token chooses `chosen` experts in each layer."""
        self.experts = experts = [expert for layer in layers for expert in layer]
        self._count, self._require_open = len(layers[0]), require_open
        self._book = Book(experts, [1.0 if it.stays_on_disk else _STORE_COST for it in experts])
        self.total_bytes, largest = sum(self._book.sizes), max(self._book.sizes)
        self.least_bytes = min(2 * largest, self.total_bytes)  # in use, and coming next
        self.wanted_bytes = min(2 * chosen * largest, self.total_bytes)  # the same, for a layer
        self.fixed_bytes = sum(expert.fixed_bytes for expert in experts)  # beside the room
        self._lock = ForkSafeLock()  # guards the book, the experts and all of the below
        self._book.totals[ROOM] = self.least_bytes
        self._weight = 1.0  # old uses are not made to count less: new ones are made to count more
        self._cold = ColdSpell(turns=len(layers))
        self._cold.renew()
        start_afresh_after_forks(self)

    @property
    def room(self) -> int:
        return self._book.totals[ROOM]

    @property
    def missed_bytes(self) -> int:
        """Of chosen experts that were absent, or only just guessed."""
        return self._book.totals[MISSED_BYTES]

    def start_afresh(self) -> None:
        self._is_torn = True

    def resize(self, room: int) -> None:
        self._alone(self._resize, room)

    def shortcut(self, layer: int, choices: np.ndarray) -> Shortcut:
        """For `serve`, with this very array each time."""
        return self._book.bind(layer * self._count, choices)

    def serve(
        self,
        layer: int,
        choices: np.ndarray,
        guesses: np.ndarray | None,
        compute: Compute,
        shortcut: Shortcut | None = None,
    ) -> None:
        """Calls `compute` with one group after another of the chosen experts, while the layer's
        tables hold them; or once with None, if they hold all. `guesses` are for the next layer.
        Both arrays have a row for each token."""
        self._alone(self._serve, layer, choices, guesses, compute, shortcut)

    def _alone(self, work: Callable[..., None], *arguments: object) -> None:
        if self._lock.is_mine():
            raise CannotWaitError(
                "a signal handler or finalizer has interrupted the very model that it wants to "
                "run; set a flag in it, and run the model afterwards"
            )
        with self._lock:
            if self._is_torn:
                self._mend()
            self._is_torn = True
            work(*arguments)
            self._is_torn = False

    def _mend(self) -> None:
        book = self._book
        for number, expert in enumerate(self.experts):
            if not (book.is_held[number] and expert.is_ready):
                expert.abandon()
                book.is_held[number] = False
            book.ranks[number] = book.worths[number] if book.is_held[number] else math.inf
            book.set_pages(number, expert.lasting_pages)
        book.totals[HELD_BYTES] = int(np.dot(book.sizes, book.is_held))
        self._make_room(0)

    def _resize(self, room: int) -> None:
        self._book.totals[ROOM] = room
        self._make_room(0)

    def _serve(
        self,
        layer: int,
        choices: np.ndarray,
        guesses: np.ndarray | None,
        compute: Compute,
        shortcut: Shortcut | None,
    ) -> None:
        if layer == 0:
            self._advance(tokens=len(choices))
            if shortcut and not self._cold:  # which does not see whether its misses reach the disk
                self._cold.take_turn()
        if shortcut and not self._cold and shortcut():
            compute(None)
            return
        first, experts, book = layer * self._count, self.experts, self._book
        needed, likely = self._count_uses(first, choices), []
        missing = [it for it in needed if not (book.is_held[it] and experts[it].is_ready)]
        if missing:
            book.totals[MISSED_BYTES] += sum([book.sizes[number] for number in missing])
            self._cold.take_turn()
            if any([experts[number].is_far() for number in missing]):  # noqa: C419
                self._require_open()
                self._cold.renew()
        if (is_cold := bool(self._cold)) and guesses is not None:  # else misses cost too little
            trusted = guesses[:, : round(_TRUSTED_GUESSES * guesses.shape[1])]
            likely = [first + self._count + it for it in dict.fromkeys(trusted.T.ravel().tolist())]
        groups = self._groups(needed)
        in_bulk = 2 * len(needed) > self._count
        for group, following in zip(groups, [*groups[1:], likely], strict=True):
            self._admit(group + following, is_cold, in_bulk)
            if is_cold and group is groups[0]:
                for number in needed + likely:
                    if not book.is_held[number]:
                        experts[number].prefetch()
            for number in group:
                if not experts[number].is_ready:
                    experts[number].finish()
                    book.set_pages(number, experts[number].lasting_pages)
            compute(None if group is needed else [number - first for number in group])

    def _count_uses(self, first: int, choices: np.ndarray) -> list[int]:
        """Returns the experts that were chosen."""
        book = self._book
        uses: Mapping[int, int]
        if len(choices) == 1:
            uses = dict.fromkeys(choices.tolist()[0], 1)
        else:
            uses = {it: n for it, n in enumerate(np.bincount(choices.ravel()).tolist()) if n}
        for index, count in uses.items():
            book.worths[first + index] += count * book.use_worth[0] * book.costs[first + index]
        return [first + index for index in uses]

    def _advance(self, *, tokens: int) -> None:
        """However long a prompt is, it counts no more than all that came before it. Otherwise its
        first layers would evict the experts of the later ones, just before those are needed."""
        book = self._book
        if self._weight > _LARGEST_WEIGHT:
            for column in map(np.asarray, (book.ranks, book.worths)):
                column /= self._weight
            self._weight = 1.0
        gain = self._weight * (2 ** min(tokens / _HALF_LIFE_TOKENS, 1) - 1)
        self._weight, book.use_worth[0] = self._weight + gain, gain / tokens

    def _groups(self, needed: list[int]) -> list[list[int]]:
        """Each leaves room for the next to arrive. Those held go first, before they are evicted."""
        sizes = self._book.sizes
        if sum([sizes[number] for number in needed]) <= self.room:
            return [needed]
        groups, size = [[]], 0
        for number in sorted(needed, key=lambda number: not self._book.is_held[number]):
            if (size := size + sizes[number]) > self.room // 2 and groups[-1]:
                groups.append([])
                size = sizes[number]
            groups[-1].append(number)
        return groups

    def _admit(self, numbers: list[int], is_cold: bool, in_bulk: bool) -> None:
        """Holds as many as there is room for, in order, and starts to read those that are new."""
        book = self._book
        room, fitting, new, new_bytes = self.room, [], [], 0
        for number in numbers:
            if (room := room - book.sizes[number]) < 0:
                break
            fitting.append(number)
            book.ranks[number] = math.inf
            if not book.is_held[number]:
                new.append(number)
                new_bytes += book.sizes[number]
        if new:
            self._make_room(new_bytes)
            book.totals[HELD_BYTES] += new_bytes
            for number in new:
                book.is_held[number] = True
                self.experts[number].start(is_cold, in_bulk)
                book.set_pages(number, self.experts[number].lasting_pages)
        for number in fitting:
            book.ranks[number] = book.worths[number]

    def _make_room(self, size: int) -> None:
        book, victims = self._book, []
        ranks, held_bytes = np.asarray(book.ranks), book.totals[HELD_BYTES]
        while held_bytes + size > self.room:
            victims.append(victim := int(ranks.argmin()))
            book.ranks[victim] = math.inf
            held_bytes -= book.sizes[victim]
        if victims:
            drop_pages([self.experts[victim].release() for victim in victims])
            for victim in victims:
                book.is_held[victim] = False
                book.set_pages(victim, self.experts[victim].lasting_pages)
            book.totals[HELD_BYTES] = held_bytes
