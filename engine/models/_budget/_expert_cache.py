"""Which experts are in memory: those that recent tokens have used most often."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ....cache._base import CannotWaitError, ForkSafeLock, start_afresh_after_forks
from ._cold_spell import ColdSpell
from ._expert import Expert

# Every token visits the layers in order, so the least recently used expert is the next one needed.
_HALF_LIFE_TOKENS = 24
_DECAY = 0.5 ** (1 / _HALF_LIFE_TOKENS)
_STORE_COST = 8.0  # of a miss that goes to the store, in misses that the disk serves

Compute = Callable[[list[int], bool], None]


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
        self.total_bytes, largest = sum(it.size for it in experts), max(it.size for it in experts)
        self.least_bytes = min(2 * largest, self.total_bytes)  # in use, and coming next
        self.wanted_bytes = min(2 * chosen * largest, self.total_bytes)  # the same, for a layer
        self.missed_bytes = 0  # of the experts that were not ready when they were chosen
        self.room = self.least_bytes
        self._costs = np.array([1.0 if it.stays_on_disk else _STORE_COST for it in experts])
        self._lock = ForkSafeLock()  # guards all of the below, and the experts
        self._held: dict[int, Expert] = {}  # entered before it is read, and removed once released
        self._held_bytes = 0
        self._usage = np.zeros((len(layers), self._count))  # the share of tokens that chose each
        self._absence = np.full(len(experts), math.inf)  # 0 for those that are held
        self._cold = ColdSpell(turns=len(layers))
        self._cold.renew()
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._is_torn = True

    def resize(self, room: int) -> None:
        def shrink() -> None:
            self.room = room
            self._make_room(0, self._ranks(sparing=[]))

        self._alone(shrink)

    def serve(
        self,
        layer: int,
        choices: np.ndarray,
        guesses: np.ndarray | None,
        compute: Compute,
    ) -> None:
        """Calls `compute` with one group after another of the chosen experts, while the layer's
        tables hold them, and with whether that is all of them. `guesses` are for the next layer."""
        self._alone(lambda: self._serve(layer, choices, guesses, compute))

    def _alone(self, work: Callable[[], None]) -> None:
        if self._lock.is_mine():
            raise CannotWaitError(
                "a signal handler or finalizer has interrupted the very model that it wants to "
                "run; set a flag in it, and run the model afterwards"
            )
        with self._lock:
            if self._is_torn:
                self._mend()
            self._is_torn = True
            work()
            self._is_torn = False

    def _mend(self) -> None:
        for number, expert in list(self._held.items()):
            if not expert.is_ready:
                expert.abandon_reads()
                self._evict(number)
        self._held_bytes = sum(expert.size for expert in self._held.values())
        self._absence[:] = math.inf
        self._absence[list(self._held)] = 0
        self._make_room(0, self._ranks(sparing=[]))

    def _serve(
        self,
        layer: int,
        choices: np.ndarray,
        guesses: np.ndarray | None,
        compute: Compute,
    ) -> None:
        first, experts = layer * self._count, self.experts
        needed = [first + index for index in self._count_uses(layer, choices)]
        missing = [number for number in needed if not experts[number].is_ready]
        self.missed_bytes += sum(experts[number].size for number in missing)
        self._cold.take_turn()
        if any(experts[number].is_far for number in missing):
            self._require_open()
            self._cold.renew()
        is_cold, likely = bool(self._cold), []
        if is_cold and guesses is not None:  # else a miss costs less than a wrong guess
            in_order = dict.fromkeys(guesses.reshape(-1, guesses.shape[-1]).T.ravel().tolist())
            likely = [first + self._count + index for index in in_order]
        groups = self._groups(needed)
        for group, following in zip(groups, [*groups[1:], likely], strict=True):
            self._admit([*group, *following], is_cold, in_bulk=2 * len(needed) > self._count)
            if group is groups[0] and is_cold:
                for number in (*needed, *likely):
                    if number not in self._held:
                        experts[number].prefetch()
            for number in group:
                if not experts[number].is_ready:
                    experts[number].finish()
            compute([number - first for number in group], len(groups) == 1)

    def _count_uses(self, layer: int, choices: np.ndarray) -> list[int]:
        """Returns the experts that were chosen."""
        uses = np.bincount(choices.ravel(), minlength=self._count)
        tokens = choices.size // choices.shape[-1]
        usage, kept = self._usage[layer], _DECAY**tokens
        usage *= kept
        usage += uses * ((1 - kept) / tokens)
        return uses.nonzero()[0].tolist()

    def _groups(self, needed: list[int]) -> list[list[int]]:
        """Each leaves room for the next to arrive. Those held go first, before they are evicted."""
        if sum(self.experts[number].size for number in needed) <= self.room:
            return [needed]
        groups, size = [[]], 0
        for number in sorted(needed, key=lambda number: number not in self._held):
            if (size := size + self.experts[number].size) > self.room // 2 and groups[-1]:
                groups.append([])
                size = self.experts[number].size
            groups[-1].append(number)
        return groups

    def _admit(self, numbers: list[int], is_cold: bool, *, in_bulk: bool) -> None:
        """Starts as many as there is room for, in order."""
        room, fitting = self.room, []
        for number in numbers:
            if (room := room - self.experts[number].size) < 0:
                break
            fitting.append(number)
        if not (absent := [number for number in fitting if number not in self._held]):
            return
        ranks = self._ranks(sparing=fitting)
        for number in absent:
            expert = self.experts[number]
            self._make_room(expert.size, ranks)
            self._held[number], self._absence[number] = expert, 0
            self._held_bytes += expert.size
            expert.start(is_cold=is_cold, in_bulk=in_bulk)

    def _ranks(self, *, sparing: list[int]) -> np.ndarray:
        """What evicting each expert would cost."""
        ranks = self._usage.ravel() * self._costs + self._absence
        ranks[sparing] = math.inf
        return ranks

    def _make_room(self, size: int, ranks: np.ndarray) -> None:
        while self._held_bytes + size > self.room:
            ranks[victim := int(ranks.argmin())] = math.inf
            self._evict(victim)

    def _evict(self, number: int) -> None:
        expert = self._held[number]
        expert.release()
        del self._held[number]
        self._held_bytes -= expert.size
        self._absence[number] = math.inf
