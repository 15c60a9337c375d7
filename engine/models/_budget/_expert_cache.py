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

_HALF_LIFE_TOKENS = 24
_LARGEST_WEIGHT = 1e100
_STORE_COST = 8.0  # of a miss that goes to the store, in misses that the disk serves
_TRUSTED_GUESSES = 0.85  # a router's last choices are close calls, and half of those guesses fail

Compute = Callable[[list[int] | None], None]


class ExpertCache:
    """Holds up to `room` bytes of experts, counting those that are on their way.

    Experts are numbered through all the layers. One caller is served at a time. Whatever cuts a
    call short, the next one first lets go of every expert that is not whole.

    This runs between the kernels of every layer, which leave the processor's caches cold. So a
    decode step's path through it is kept short, and mostly clear of NumPy.
    """

    def __init__(
        self, layers: Sequence[Sequence[Expert]], *, chosen: int, require_open: Callable[[], None]
    ) -> None:
        """A token chooses `chosen` experts in each layer."""
        self.experts = experts = [expert for layer in layers for expert in layer]
        self._count, self._require_open = len(layers[0]), require_open
        self._sizes = [expert.size for expert in experts]
        self._costs = [1.0 if expert.stays_on_disk else _STORE_COST for expert in experts]
        self.total_bytes, largest = sum(self._sizes), max(self._sizes)
        self.least_bytes = min(2 * largest, self.total_bytes)  # in use, and coming next
        self.wanted_bytes = min(2 * chosen * largest, self.total_bytes)  # the same, for a layer
        self.fixed_bytes = sum(expert.fixed_bytes for expert in experts)  # beside the room
        self._lock = ForkSafeLock()  # guards all of the below, and the experts
        self.room = self.least_bytes
        self.missed_bytes = 0  # of chosen experts that were absent, or only just guessed
        self._held: set[int] = set()  # entered before it is read, and removed once released
        self._held_bytes = 0
        # Old uses are not made to count less. New ones are made to count more.
        self._weight = self._use_weight = 1.0
        self._worths = [0.0] * len(experts)
        self._ranks = np.full(len(experts), math.inf)  # the worth of each that may be evicted
        self._rank_of = self._ranks.data.cast("B").cast("d")
        self._cold = ColdSpell(turns=len(layers))
        self._cold.renew()
        start_afresh_after_forks(self)

    def start_afresh(self) -> None:
        self._is_torn = True

    def resize(self, room: int) -> None:
        self._alone(self._resize, room)

    def serve(
        self, layer: int, choices: np.ndarray, guesses: np.ndarray | None, compute: Compute
    ) -> None:
        """Calls `compute` with one group after another of the chosen experts, while the layer's
        tables hold them; or once with None, if they hold all. `guesses` are for the next layer.
        Both arrays have a row for each token."""
        self._alone(self._serve, layer, choices, guesses, compute)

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
        for number, expert in enumerate(self.experts):
            if number not in self._held or not expert.is_ready:
                expert.abandon()
                self._held.discard(number)
            self._rank_of[number] = self._worths[number] if number in self._held else math.inf
        self._held_bytes = sum(self._sizes[number] for number in self._held)
        self._make_room(0)

    def _resize(self, room: int) -> None:
        self.room = room
        self._make_room(0)

    def _serve(
        self, layer: int, choices: np.ndarray, guesses: np.ndarray | None, compute: Compute
    ) -> None:
        first, experts, held = layer * self._count, self.experts, self._held
        needed, likely = self._count_uses(layer, choices), []
        missing = [number for number in needed if not (number in held and experts[number].is_ready)]
        if missing:
            self.missed_bytes += sum([self._sizes[number] for number in missing])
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
                    if number not in held:
                        experts[number].prefetch()
            for number in group:
                if not experts[number].is_ready:
                    experts[number].finish()
            compute(None if group is needed else [number - first for number in group])

    def _count_uses(self, layer: int, choices: np.ndarray) -> list[int]:
        """Returns the experts that were chosen."""
        if layer == 0:
            self._advance(tokens=len(choices))
        first, worths, costs = layer * self._count, self._worths, self._costs
        uses: Mapping[int, int]
        if len(choices) == 1:
            uses = dict.fromkeys(choices.tolist()[0], 1)
        else:
            uses = {it: n for it, n in enumerate(np.bincount(choices.ravel()).tolist()) if n}
        for index, count in uses.items():
            worths[first + index] += count * self._use_weight * costs[first + index]
        return [first + index for index in uses]

    def _advance(self, *, tokens: int) -> None:
        """However long a prompt is, it counts no more than all that came before it. Otherwise its
        first layers would evict the experts of the later ones, just before those are needed."""
        if self._weight > _LARGEST_WEIGHT:
            self._ranks /= self._weight
            self._worths, self._weight = [worth / self._weight for worth in self._worths], 1.0
        gain = self._weight * (2 ** min(tokens / _HALF_LIFE_TOKENS, 1) - 1)
        self._weight, self._use_weight = self._weight + gain, gain / tokens

    def _groups(self, needed: list[int]) -> list[list[int]]:
        """Each leaves room for the next to arrive. Those held go first, before they are evicted."""
        sizes = self._sizes
        if sum([sizes[number] for number in needed]) <= self.room:
            return [needed]
        groups, size = [[]], 0
        for number in sorted(needed, key=lambda number: number not in self._held):
            if (size := size + sizes[number]) > self.room // 2 and groups[-1]:
                groups.append([])
                size = sizes[number]
            groups[-1].append(number)
        return groups

    def _admit(self, numbers: list[int], is_cold: bool, in_bulk: bool) -> None:
        """Holds as many as there is room for, in order, and starts to read those that are new."""
        held, sizes, rank_of = self._held, self._sizes, self._rank_of
        room, fitting, new, new_bytes = self.room, [], [], 0
        for number in numbers:
            if (room := room - sizes[number]) < 0:
                break
            fitting.append(number)
            rank_of[number] = math.inf
            if number not in held:
                new.append(number)
                new_bytes += sizes[number]
        if new:
            self._make_room(new_bytes)
            held.update(new)
            self._held_bytes += new_bytes
            for number in new:
                self.experts[number].start(is_cold, in_bulk)
        for number in fitting:
            rank_of[number] = self._worths[number]

    def _make_room(self, size: int) -> None:
        victims, excess = [], self._held_bytes + size - self.room
        while excess > 0:
            victims.append(victim := int(self._ranks.argmin()))
            self._rank_of[victim] = math.inf
            excess -= self._sizes[victim]
        if victims:
            drop_pages([self.experts[victim].release() for victim in victims])
            self._held.difference_update(victims)
            self._held_bytes = excess - size + self.room
