"""Whether weights have lately had to come from further away than the kernel's page cache."""

import resource


class ColdSpell:
    """True from when the process reads from a disk until `turns` have passed with no such read.

    Pages that the kernel still caches fault in fastest on the cores that compute. Others are
    worth bringing ahead of their use.
    """

    def __init__(self, *, turns: int) -> None:
        self.turns, self._turns_left = turns, 0
        self._reads = _reads_from_disk()

    def __bool__(self) -> bool:
        return self._turns_left > 0

    def renew(self) -> None:
        self._turns_left = self.turns

    def take_turn(self) -> None:
        before, self._reads = self._reads, _reads_from_disk()
        self._turns_left = self.turns if self._reads > before else self._turns_left - 1


def _reads_from_disk() -> int:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_majflt + usage.ru_inblock
