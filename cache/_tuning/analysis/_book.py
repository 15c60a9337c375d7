"""The ledger's queries over rows in memory, several times faster than SQLite's."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from ..._disk import Row, Totals


class MemoryBook:
    """Time only moves forward in a replay, so the order of arrival is the order of age."""

    def __init__(self) -> None:
        self._ordinary, self._passing = OrderedDict[str, Row](), OrderedDict[str, Row]()
        self._bytes = self._passing_bytes = 0

    def totals(self) -> Totals:
        return Totals(self._bytes, self._passing_bytes, None)

    def oldest(self, *, passing: bool) -> Row | None:
        return next(iter((self._passing if passing else self._ordinary).values()), None)

    def oldest_resident_block(self) -> Row | None:
        return self.oldest(passing=False)

    def put(self, rows: Sequence[Row]) -> None:
        """The rows must be new to the book."""
        for row in rows:
            self._bytes += row.bytes
            if row.passing:
                self._passing[row.name] = row
                self._passing_bytes += row.bytes
            else:
                self._ordinary[row.name] = row

    def touch(self, uses: Iterable[tuple[float, bool, str]]) -> None:
        for now, passing, name in uses:
            if row := self._ordinary.pop(name, None):
                self._passing_bytes += row.bytes * passing
            elif row := self._passing.pop(name, None):
                passing = True
            else:
                continue
            rows = self._passing if passing else self._ordinary
            rows[name] = Row(name, row.bytes, now, passing)

    def drop(self, names: Iterable[str]) -> None:
        for name in names:
            row = self._ordinary.pop(name, None) or self._passing.pop(name)
            self._bytes -= row.bytes
            self._passing_bytes -= row.bytes * row.passing
