"""Which epoch the next iteration reads, and where in it."""

import dataclasses
from typing import Any, Generic, Protocol, Self, TypeVar

from .._arguments import whole_number
from .._frameworks import find_callers


class Mark(Protocol):
    """A frozen dataclass that says where a loader stands."""

    @property
    def epoch(self) -> int: ...

    @property
    def finished(self) -> bool: ...

    @property
    def progress(self) -> object:
        """Changes with each batch."""

    def at_start_of(self, epoch: int) -> Self: ...


Where = TypeVar("Where", bound=Mark)


class Passes(Generic[Where]):
    """Each iteration is the next epoch, unless a state, `set_epoch` or an error says otherwise."""

    def __init__(self, position: Where) -> None:
        self._position = position
        self._begun = False  # an iteration has started from _position
        self._began_at: object = None
        self._iteration = 0  # only the latest may move _position
        self._is_steered = False  # by a state, or by the user's set_epoch

    @property
    def epoch(self) -> int:
        """The epoch under way or, between epochs, the next one. The first is 0."""
        position = self._current()
        return position.epoch + position.finished

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch. A state just loaded for that epoch keeps its place."""
        epoch, callers = whole_number("epoch", epoch, at_least=0), find_callers()
        # Accelerate counts its own passes from 0, also after a resume.
        if not (callers.is_accelerate_pass and self._is_steered):
            self._is_steered |= not callers.is_accelerate_pass
            self._choose_epoch(epoch)

    def _choose_epoch(self, epoch: int) -> None:
        position: Any = self._position
        if self._begun or epoch != position.epoch:
            self._move_to(position.at_start_of(epoch))
        else:
            self._move_to(dataclasses.replace(position, finished=False))

    def _resume_at(self, position: Where) -> None:
        self._move_to(position)
        self._is_steered = True

    def _current(self) -> Where:
        return self._position

    def _move_to(self, position: Where) -> None:
        self._position, self._begun = position, False
        self._iteration += 1

    def _keep_place(self, iteration: int) -> None:
        """An error has struck this iteration, so the next one finishes its epoch."""
        if iteration == self._iteration:
            self._begun = False

    def _prepared(self, position: Where) -> Where:
        return position

    def _begin(self) -> tuple[Where, int]:
        """Where a new iteration starts, and its number."""
        position = self._position
        if position.finished or (self._begun and position.progress != self._began_at):
            position = position.at_start_of(position.epoch + 1)
        self._move_to(self._prepared(position))
        self._begun, self._began_at = True, self._position.progress
        return self._position, self._iteration
