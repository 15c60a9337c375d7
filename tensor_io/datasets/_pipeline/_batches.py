"""What the loaders share: handing out an epoch's batches, and moving the position with them."""

import contextlib
import dataclasses
from collections.abc import Generator, Iterator
from typing import Any

from .._order import Passes
from ._pass import Pass

NO_BATCH = object()  # in place of a batch, where the position moves with nothing to hand out


@dataclasses.dataclass(slots=True)
class _Progress:
    """How far one iteration has come. The loader's own position follows only the latest."""

    position: Any = None
    iteration: int = -1


class Batches(Passes[Any]):
    def _batches_from(self, position: Any) -> Generator[tuple[Any, Any]]:
        """Each batch that is left of the epoch, with the position after it."""
        raise NotImplementedError

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        progress = _Progress()
        return Pass(lambda: self._hand_out(progress), lambda: self._keep_place(progress.iteration))

    def _hand_out(self, progress: _Progress) -> Generator[Any]:
        if progress.position is None:
            progress.position, progress.iteration = self._begin()
        position, iteration = progress.position, progress.iteration
        if iteration == self._iteration:
            self._begun = True
        with contextlib.closing(self._batches_from(position)) as batches:
            for batch, position in batches:
                # No call stands between here and the yield, so Ctrl-C cannot lose the batch.
                progress.position = position
                if iteration == self._iteration:
                    self._position = position
                if batch is not NO_BATCH:
                    yield batch
        if iteration == self._iteration:
            self._position = dataclasses.replace(position, finished=True)
