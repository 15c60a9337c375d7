"""A graph's named functions, and which of them is the gradient of which."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ._errors import NotFoundError

if TYPE_CHECKING:
    from ._function import Function


class Library:
    """The functions that a graph knows by name."""

    def __init__(self) -> None:
        self._functions: dict[str, Function] = {}
        self._gradients: dict[str, str] = {}

    @property
    def names(self) -> list[str]:
        return sorted(self._functions)

    @property
    def gradients(self) -> list[tuple[str, str]]:
        """(function, gradient) pairs of names."""
        return sorted(self._gradients.items())

    def __getitem__(self, name: str) -> Function:
        if name not in self._functions:
            raise NotFoundError(f"the library has no function {name!r}; it has {self.names}")
        return self._functions[name]

    def gradient_of(self, function: Function) -> Function | None:
        name = function.name
        if name in self._gradients and _same(self._functions[name], function):
            return self._functions[self._gradients[name]]
        return None

    def add(self, function: Function, *, gradient: Function | None = None) -> None:
        """Add `function`, and link `gradient` to it.

        A gradient takes the function's inputs, then one upstream gradient per output, and gives
        one gradient per input.
        """
        self._check(function, gradient)
        self._functions.setdefault(function.name, function)
        if gradient is not None:
            self._functions.setdefault(gradient.name, gradient)
            self._gradients[function.name] = gradient.name

    def update(self, other: Library) -> None:
        """Add all of `other`'s functions and links or, if one conflicts, none."""
        entries = [(each, other.gradient_of(each)) for each in other._functions.values()]
        for function, gradient in entries:
            self._check(function, gradient)
        for function, gradient in entries:
            self.add(function, gradient=gradient)

    def _check(self, function: Function, gradient: Function | None) -> None:
        known = dict(self._functions)
        for each in [function] if gradient is None else [function, gradient]:
            if not _same(known.setdefault(each.name, each), each):
                raise ValueError(
                    f"the library already has a different function named {each.name!r}; rename one"
                )
        if gradient is not None:
            linked = self._gradients.get(function.name, gradient.name)
            if linked != gradient.name:
                raise ValueError(
                    f"cannot make {gradient.name!r} the gradient of {function.name!r}, "
                    f"which already has {linked!r}"
                )


def _same(first: Function, second: Function) -> bool:
    return first is second or first.to_bytes() == second.to_bytes()
