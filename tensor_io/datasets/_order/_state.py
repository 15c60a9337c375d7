"""Where a loader stands, and the JSON form of that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..._validation import DamageError, expect, require
from .._arguments import MAX_RANKS

STATE_FORMAT, PIPELINE_FORMAT = "millpond.loader", "millpond.pipeline"
STATE_VERSION = 1
MAX_STAGES = 10_000

# Each is a shard, its next chunk, and where that chunk's data starts.
Anchors = tuple[tuple[int, int, int], ...]


class Stage(NamedTuple):
    """A part of the epoch that was read by one number of ranks."""

    world_size: int
    long: int = 0  # samples taken by each rank that has the larger share
    short: int = 0  # by each of the others


class Place(NamedTuple):
    """A single rank's position, in terms that need no shard's length."""

    window: int = 0
    skip: int = 0
    anchors: Anchors = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Position:
    seed: int
    shuffle: bool
    shuffle_bytes: int | None
    epoch: int = 0
    stages: tuple[Stage, ...] = ()
    place: Place | None = None
    finished: bool = False

    @property
    def progress(self) -> object:
        return self.stages

    def at_start_of(self, epoch: int) -> "Position":
        return replace(self, epoch=epoch, stages=(), place=None, finished=False)

    def for_ranks(self, world_size: int) -> "Position":
        """The same position, with a last stage of this many ranks."""
        stages = tuple(stage for stage in self.stages if stage.long)
        if stages and stages[-1].world_size == world_size:
            return replace(self, stages=stages)
        place = None if stages or world_size > 1 else Place()
        return replace(self, stages=(*stages, Stage(world_size)), place=place)

    def after(self, long: int, short: int, place: Place | None) -> "Position":
        """The position one batch later."""
        *earlier, last = self.stages
        return Position(
            seed=self.seed,
            shuffle=self.shuffle,
            shuffle_bytes=self.shuffle_bytes,
            epoch=self.epoch,
            stages=(*earlier, Stage(last.world_size, last.long + long, last.short + short)),
            place=place,
        )


def write_state(position: Position, dataset: dict[str, Any]) -> dict[str, Any]:
    place = position.place
    return {
        "format": STATE_FORMAT,
        "version": STATE_VERSION,
        "seed": position.seed,
        "shuffle": position.shuffle,
        "shuffle_bytes": position.shuffle_bytes,
        "epoch": position.epoch,
        "finished": position.finished,
        "stages": [list(stage) for stage in position.stages],
        "place": place and [place.window, place.skip, [list(each) for each in place.anchors]],
        "dataset": dataset,
    }


def read_state(state: Mapping[str, Any]) -> Position:
    """Raises DamageError if a field is missing or of the wrong kind."""
    place = None
    if (saved := require(state, "place")) is not None:
        window, skip, anchors = _triple(saved)
        triples = map(_triple, expect(anchors, list | tuple, "the list of anchors"))
        counted = tuple((count_in(a), count_in(b), count_in(c)) for a, b, c in triples)
        place = Place(count_in(window), count_in(skip), counted)
    stages = read_stages(require(state, "stages", list | tuple))
    if place and [stage.world_size for stage in stages] != [1]:
        raise DamageError("it has a single rank's place, and not a single rank")
    shuffle_bytes = require(state, "shuffle_bytes")
    return Position(
        seed=count_in(require(state, "seed")),
        shuffle=bool(require(state, "shuffle")),
        shuffle_bytes=None if shuffle_bytes is None else count_in(shuffle_bytes),
        epoch=count_in(require(state, "epoch")),
        stages=stages,
        place=place,
        finished=bool(require(state, "finished")),
    )


def read_stages(listed: Sequence[Any]) -> tuple[Stage, ...]:
    stages = tuple(Stage(*map(count_in, _triple(stage))) for stage in listed)
    # Resuming retraces every rank of every stage.
    if len(stages) > MAX_STAGES or sum(stage.world_size for stage in stages) > MAX_RANKS:
        raise DamageError(f"it has over {MAX_STAGES:,} stages, or over {MAX_RANKS:,} ranks in them")
    for world_size, long, short in stages:
        if not world_size:
            raise DamageError("a stage has no ranks")
        if long - short not in (0, 1):
            raise DamageError(
                f"ranks that keep in step cannot have read {long} and {short} samples"
            )
    return stages


def check_reach(stages: Sequence[Stage], length: int) -> None:
    """Raises DamageError if the stages have read more samples than there are."""
    for world_size, long, short in stages:
        each, extra = divmod(length, world_size)
        if short > each or long > each + bool(extra):
            raise DamageError("its place is past the end of the epoch")
        length -= extra * long + (world_size - extra) * short


def damaged_state(cause: object) -> ValueError:
    return ValueError(f"the loader's state is damaged ({cause}); pass what state_dict() returned")


def check_state_version(state: object, format: str = STATE_FORMAT) -> None:
    found = state.get("format") if isinstance(state, Mapping) else None
    if found != format and found in (STATE_FORMAT, PIPELINE_FORMAT):
        raise ValueError(
            "a dataset's state and a filtered, packed or mixed one's do not fit each other; "
            "build the same pipeline, or start the epoch anew with set_epoch"
        )
    if not isinstance(state, Mapping) or found != format:
        raise ValueError("this is not a millpond loader's state; pass what state_dict() returned")
    if state.get("version") != STATE_VERSION:
        raise ValueError(
            f"the loader's state has version {state.get('version')!r}, and this millpond reads "
            f"version {STATE_VERSION}; upgrade millpond"
        )


def _triple(value: object) -> Sequence[Any]:
    if not isinstance(value, Sequence) or len(value) != 3:
        raise DamageError(f"{value!r:.60} is not a list of three")
    return value


def count_in(value: object) -> int:
    if type(value) is not int or value < 0:
        raise DamageError(f"{value!r:.60} is not a count")
    return value
