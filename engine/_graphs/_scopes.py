"""The name scopes of a graph: every prefix, up to a "/", under which some op lives."""

import itertools


class Scopes:
    """A tree of names' parts. Whole prefixes would cost a deep name the square of its length."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[int, str], int] = {}  # by the enclosing scope's, and a part

    def __len__(self) -> int:
        return len(self._numbers)

    def __contains__(self, name: str) -> bool:
        number = 0
        return all(number := self._numbers.get((number, part), 0) for part in name.split("/"))

    def add_those_of(self, op_name: str) -> None:
        number = 0
        for part in op_name.split("/")[:-1]:
            number = self._numbers.setdefault((number, part), len(self._numbers) + 1)

    def keep_first(self, count: int) -> None:
        self._numbers = dict(itertools.islice(self._numbers.items(), count))
