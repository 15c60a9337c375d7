"""Divides a budget between working memory, the stream's window, resident weights and experts."""

import math
import weakref
from collections.abc import Mapping, Sequence

from ....cache._base import ForkSafeLock, format_size
from ..._core import Weight
from ._expert_cache import ExpertCache
from ._pieces import Piece

# Working memory up to this is part of the process's fixed overhead, not of the budget.
FREE_WORKING_BYTES = 64 * 2**20
_RUN_BLOCKS = 32
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class BudgetError(ValueError):
    """A memory budget is too small for what was asked."""


class CommandBudget(str):
    """A budget that loading accepts whatever its size. The work that follows is refused instead,
    so that a command's first refusal names a budget with which all of it runs."""


def format_budget(size: int) -> str:
    """Rounded up to three digits, so that it can be typed back and works."""
    unit = 10 ** max(len(str(size)) - 3, 0)
    size = -(-size // unit) * unit
    scale = min((len(str(size)) - 1) // 3, 4)
    return f"{size / 1000**scale:g}{('B', 'kB', 'MB', 'GB', 'TB')[scale]}"


def _by_merit(pieces: Sequence[Piece], favoured: set[Piece]) -> list[Piece]:
    """First those that would be fetched again in every pass.

    They come in runs of neighbours, since a block is saved only if none of it is streamed. The runs
    are spread over the model, so that there is always some computing for a fetch to hide behind.
    """
    places, run, filled = {}, 0, 0
    for piece in sorted(pieces, key=lambda it: (it.spans[0].blob.path, it.spans[0].start)):
        places[piece] = run * _GOLDEN_RATIO % 1, len(places)
        if (filled := filled + piece.size) >= _RUN_BLOCKS * piece.block_size:
            run, filled = run + 1, 0
    return sorted(pieces, key=lambda it: (it.stays_on_disk, it not in favoured, places[it]))


class Account:
    """Those who need working memory say so, and resident weights give way to them."""

    def __init__(
        self,
        budget: int,
        weights: Mapping[Piece, Weight],
        *,
        favoured: Sequence[Piece],
        working_bytes: int,
        held_back_bytes: int,
        experts: ExpertCache | None,
    ) -> None:
        """`working_bytes` are taken for good. The `favoured` pieces are the last to give way.

        `held_back_bytes` are taken from the weights that could stay, and never cause a refusal.
        """
        self._held_back_bytes = held_back_bytes
        self.budget, self._weights, self._experts = budget, weights, experts
        matrices = [piece for piece in weights if not piece.always_stays]
        self._fixed_bytes = sum(piece.size for piece in weights if piece.always_stays)
        self._fixed_bytes += experts.least_bytes + experts.fixed_bytes if experts else 0
        self._matrix_bytes = sum(piece.size for piece in matrices)
        self._window_bytes = 2 * max(piece.size for piece in matrices)  # in use, and coming next
        self._least_weight_bytes = self._fixed_bytes + min(self._window_bytes, self._matrix_bytes)
        self._by_merit = _by_merit(matrices, set(favoured))
        self._lock = ForkSafeLock()  # guards the below, and which pieces are resident
        self._claims: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._outdated: weakref.WeakSet[object] = weakref.WeakSet()
        for piece in weights.keys() - matrices:
            piece.is_resident = weights[piece].resident = True
        self._claims[self] = working_bytes
        self._settle(working_bytes)

    def allows(self, owner: object, size: int) -> bool:
        return self._smallest_budget(owner, size) <= self.budget

    def spare_bytes(self, owner: object) -> int:
        """The most that `owner` could claim."""
        taken = self._least_weight_bytes + self._claimed_by_others(owner)
        return self.budget + FREE_WORKING_BYTES - taken

    def loose_bytes(self) -> int:
        """The most that could be claimed at the cost of cached experts alone."""
        with self._lock:
            experts = self._experts
            unclaimed = max(FREE_WORKING_BYTES - self._claimed_by_others(None), 0)
            return unclaimed + (max(experts.room - experts.wanted_bytes, 0) if experts else 0)

    def require(self, owner: object, size: int, purpose: str) -> None:
        if (smallest := self._smallest_budget(owner, size)) > self.budget:
            raise BudgetError(
                f"a memory budget of {format_size(self.budget)} is too small for {purpose}; "
                f"the smallest that works is {format_budget(smallest)}"
            )

    def claim(self, owner: object, size: int, purpose: str) -> bool:
        """Replaces `owner`'s claim, which ends with it.

        True if other weights are resident than when it last asked, since plans hold on to those.
        """
        with self._lock:
            self.require(owner, size, purpose)
            if self._settle(self._claimed_by_others(owner) + size):
                self._outdated.update(self._claims)
            self._claims[owner] = size
            is_outdated = owner in self._outdated
            self._outdated.discard(owner)
        return is_outdated

    def _smallest_budget(self, owner: object, size: int) -> int:
        """With which `owner` could claim `size` bytes."""
        working_bytes = self._claimed_by_others(owner) + size
        return self._least_weight_bytes + max(working_bytes - FREE_WORKING_BYTES, 0)

    def _claimed_by_others(self, owner: object) -> int:
        with self._lock:
            return sum(size for other, size in self._claims.items() if other is not owner)

    def _settle(self, working_bytes: int) -> bool:
        """Chooses the resident pieces, and says whether they changed.

        Every token needs all of those and only a few experts, so experts get what is left.
        """
        room = self.budget - self._fixed_bytes - max(working_bytes - FREE_WORKING_BYTES, 0)
        least = self._least_weight_bytes - self._fixed_bytes
        room = max(room - self._held_back_bytes, least)
        experts, set_aside = self._experts, 0
        if experts:  # but a layer's experts in one pass are worth a little streaming
            set_aside = min(experts.wanted_bytes - experts.least_bytes, (room - least) // 4)
            room -= set_aside
        if room < self._matrix_bytes:
            room -= self._window_bytes
        changed = False
        for piece in self._by_merit:
            stays = piece.size <= room
            room -= piece.size * stays
            if stays != piece.is_resident:
                piece.is_resident = self._weights[piece].resident = stays
                piece.release()
                changed = True
        if experts:
            experts.resize(experts.least_bytes + set_aside + max(room, 0))
        return changed
