"""The faults that come from outside the readers: in the store, and in the cache folder."""

import random
import shutil
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from benchmarks.soak import data
from tests.support.store import LoopbackStore

# name: (its odds, the store's switches, the most seconds that it lasts)
_SPELLS = {
    "calm": (10, {}, 6),
    "errors": (3, {"error_rate": 0.3}, 6),
    "cut replies": (3, {"cut_rate": 0.3}, 6),
    "stalls": (2, {"stall_rate": 0.2}, 6),
    "refusals": (1, {"deny_from": 1}, 3),
    "outages": (0.5, {"down": 1}, 25),
}
_CALM = {switch: 0 for _, switches, _ in _SPELLS.values() for switch in switches}
_DAMAGE_ODDS = 0.1  # at each tick


class Faults:
    def __init__(self, store: LoopbackStore, cache_dir: Path, dice: random.Random) -> None:
        self._store, self._cache_dir, self._dice = store, cache_dir, dice
        self._spell_ends = time.monotonic() + 5  # a first contact is not waited for
        self.counts: Counter[str] = Counter()

    def tick(self) -> None:
        dice = self._dice
        if time.monotonic() > self._spell_ends:
            (name,) = dice.choices(list(_SPELLS), [odds for odds, _, _ in _SPELLS.values()])
            _, switches, seconds = _SPELLS[name]
            self._store.set(**_CALM | switches)
            self._spell_ends = time.monotonic() + dice.uniform(1, seconds)
            self.counts[name] += bool(switches)
        if dice.random() < _DAMAGE_ODDS:
            kinds = [self._replace, self._corrupt, self._delete, self._empty, self._wipe]
            with suppress(OSError, IndexError):  # the file has gone, or there is none yet
                self.counts[dice.choices(kinds, [4, 6, 4, 1, 0.5])[0]()] += 1

    def end(self) -> None:
        self._store.set(**_CALM)

    def _replace(self) -> str:
        version = self.counts["replaced objects"] + 1
        data.put_object(self._store, self._dice.randrange(data.OBJECTS), version)
        return "replaced objects"

    def _entry(self) -> Path:
        return self._dice.choice(sorted(self._cache_dir.glob("v1/entries/*")))

    def _corrupt(self) -> str:
        """By rename, since nothing is promised of a mapped file that is changed in place."""
        damaged = bytearray((path := self._entry()).read_bytes())
        damaged[self._dice.choice(range(len(damaged)))] ^= 1
        (draft := self._cache_dir.with_suffix(".draft")).write_bytes(damaged)
        draft.replace(path)
        return "damaged files"

    def _delete(self) -> str:
        self._entry().unlink()
        return "deleted files"

    def _empty(self) -> str:
        """The ledger, the locks or the counts."""
        files = [it for it in sorted(self._cache_dir.glob("v1/*")) if it.is_file()]
        self._dice.choice(files).write_bytes(b"")
        return "emptied files"

    def _wipe(self) -> str:
        shutil.rmtree(self._cache_dir, ignore_errors=True)
        return "wiped folders"
