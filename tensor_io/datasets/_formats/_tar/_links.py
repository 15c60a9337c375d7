"""Members that are links to other members, as `tar` stores files that are hard-linked on disk."""

import posixpath
from typing import NamedTuple

from ..._shards import CHUNK_BYTES, Damage, Recent, Sample, Shard

_MAX_HOPS = 8


class Link(NamedTuple):
    key: str
    field: str


class LinkFollower:
    """Gives each link the bytes of its target. The first link costs a pass over the shard."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._places: dict[Link, tuple[int, int]] | None = None  # a chunk, and a place in it
        self._recent: Recent | None = None

    def __call__(self, samples: list[Sample | Damage]) -> list[Sample | Damage]:
        return [self._complete(each) if type(each) is Damage else each for each in samples]

    def _complete(self, damage: Damage) -> Sample | Damage:
        if damage.partial is None:
            return damage
        sample = {field: self._follow(value) for field, value in damage.partial.items()}
        return Damage(damage.offset, damage.reason) if None in sample.values() else sample

    def _follow(self, value: object) -> object:
        """None if the link leads nowhere."""
        for _ in range(_MAX_HOPS):
            if not isinstance(value, Link):
                return value
            self._recent = recent = self._recent or Recent(CHUNK_BYTES)
            if (known := recent.get(value)) is None:
                if (place := self._find_places().get(value)) is None:
                    return None
                [target] = self._shard.read_as_stored(place[0], [place[1]], recent)
                known = _fields_of(target).get(value.field)
                recent.put(value, known, weight=len(known or b"") + 256)
            value = known
        return None

    def _find_places(self) -> dict[Link, tuple[int, int]]:
        if self._places is None:
            places, cursor = {}, None
            for chunk in range(self._shard.chunk_count):
                loaded, cursor = self._shard.load_as_stored(chunk, cursor)
                for place in range(loaded.length):
                    sample = _fields_of(loaded.take([place])[0])
                    key = posixpath.normpath(sample.pop("__key__", ""))
                    for field in sample:
                        places.setdefault(Link(key, field), (chunk, place))
            self._places = places
        return self._places


def _fields_of(found: Sample | Damage) -> Sample:
    return (found.partial or {}) if isinstance(found, Damage) else found
