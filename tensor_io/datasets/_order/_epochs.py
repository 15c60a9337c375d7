"""What the loader and the batch sampler share: epochs, ranks, batch sizes and saved states."""

import itertools
import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..._validation import DamageError, expect, require
from .._arguments import LoaderOptions
from .._shards import ChunkCatalog, Prefetcher, prefetch_distance
from ._fingerprint import catalog_described, fingerprint_of
from ._passes import Passes
from ._state import (
    Place,
    Position,
    Stage,
    check_reach,
    check_state_version,
    damaged_state,
    read_state,
    write_state,
)
from ._windows import (
    MAX_WINDOW_BYTES,
    MIN_WINDOW_CHUNKS,
    WINDOWS_PER_EPOCH,
    Order,
    Window,
    divide,
    locate,
)

_log = logging.getLogger("millpond.datasets")

_USUAL_RANKS_PER_HOST = 8


class Step(NamedTuple):
    """The sizes of one batch."""

    own: int
    long: int  # on the ranks that have the larger share
    short: int


class Plan(NamedTuple):
    """The rest of one rank's epoch."""

    order: Order
    windows: list[Window]  # all of this stage's, of which `place` points at one
    place: Place
    steps: Iterator[Step]  # endless if the length is unknown

    def remaining_windows(self) -> Iterator[Window]:
        skip = self.place.skip
        for window in itertools.islice(self.windows, self.place.window, None):
            yield window._replace(start=window.start + skip)
            skip = 0


def steps_of(length: int, stage: Stage, options: LoaderOptions) -> Iterator[Step]:
    """The same number of batches on all ranks, for the rest of a stage of so many samples."""
    each, long_ranks = divmod(length, stage.world_size)
    long, short, size = each + bool(long_ranks) - stage.long, each - stage.short, options.batch_size
    while short >= (size if options.drop_last else 1):
        # A rank with one sample fewer holds one back if it would run out a batch early.
        later = 0 if options.drop_last else -(-long // size) - 1
        sizes = min(size, long), max(1, min(size, short - later))
        yield Step(sizes[options.rank >= long_ranks], *sizes)
        long, short = long - sizes[0], short - sizes[1]
    if long > 0 and not options.drop_last:
        warnings.warn(
            f"the epoch's last {long_ranks} samples are left out, because they cannot make a "
            f"batch for each of {stage.world_size} ranks; use a batch_size above 1, or accept "
            "this with drop_last=True",
            stacklevel=3,
        )


def warn_of_scan(catalog: ChunkCatalog) -> None:
    if catalog.needs_scan():
        _log.warning("reading every shard to count its samples; `millpond index` saves that")


class Epochs(Passes[Position]):
    def __init__(self, catalog: ChunkCatalog, **given: Any) -> None:
        self._options = options = LoaderOptions.checked(**given)
        seed, shuffle, shuffle_bytes = options.seed, options.shuffle, options.shuffle_bytes
        super().__init__(Position(seed=seed, shuffle=shuffle, shuffle_bytes=shuffle_bytes))
        self._opened = self._catalog = catalog  # a state may bring the other numbering
        self._batch_size = options.batch_size
        self._rank, self._world_size = options.rank, options.world_size
        self._drop_last, self._epoch_aware = options.drop_last, options.epoch_aware
        self._declare_loop()

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed out: small, JSON-able, and valid for every rank."""
        return self._saved(self._current())

    def load_state_dict(self, state: Mapping[str, Any], *, check_versions: bool = True) -> None:
        """Make the next iteration go on from a saved place, with the seed and shuffle saved there.

        The batch size and the number of ranks may differ. With `check_versions=False`, shards need
        only have kept their names and sizes, as copies do.
        """
        self._resume_at(self._adopt(state, check_versions=check_versions))
        self._declare_loop()

    def _saved(self, position: Position) -> dict[str, Any]:
        return write_state(position, self._described())

    def _described(self) -> dict[str, Any]:
        return dict(fingerprint_of(self._catalog).saved)

    def _require_described(self, saved: Any, *, check_versions: bool) -> None:
        described = expect(saved, Mapping, "a dataset's description")
        self._catalog = catalog_described(described, self._opened, check_versions=check_versions)

    def _adopt(self, state: Mapping[str, Any], *, check_versions: bool) -> Position:
        """The state's position. The catalog becomes the one that it refers to."""
        check_state_version(state)
        try:
            position, described = read_state(state), require(state, "dataset", Mapping)
            catalog = catalog_described(described, self._opened, check_versions=check_versions)
            _check_place(catalog, position)
        except DamageError as cause:
            raise damaged_state(cause) from cause
        self._catalog = catalog
        return position

    def __len__(self) -> int:
        """The number of batches in a whole epoch, on each rank."""
        short, extra = divmod(int(self._catalog.first_samples()[-1]), self._world_size)
        if self._drop_last:
            return short // self._batch_size
        return min(short, -(-(short + bool(extra)) // self._batch_size))

    def _prepared(self, position: Position) -> Position:
        return position.for_ranks(self._world_size)

    def _order(self, position: Position) -> Order:
        return Order(
            self._catalog, position.seed, position.epoch, position.shuffle, position.shuffle_bytes
        )

    def _plan(self, position: Position) -> Plan:
        """Counts the samples, unless the position has a place."""
        order = self._order(position)
        if position.place:
            steps = itertools.repeat(Step(*[self._batch_size] * 3))
            windows = order.windows(order.everything(counted=False))
            if position.place[:2] > (len(windows), 0):
                raise damaged_state("its place is past the end of the epoch")
            return Plan(order, windows, position.place, steps)
        if self._world_size > 1:
            warn_of_scan(self._catalog)
        *earlier, stage = position.stages
        left = order.everything(counted=True)
        try:
            check_reach(position.stages, left.length)
        except DamageError as cause:
            raise damaged_state(cause) from cause
        for world_size, long, short in earlier:
            extra = left.length % world_size
            taken = [long] * extra + [short] * (world_size - extra)
            left = order.left_after(divide(left, world_size), taken)
        is_long = self._rank < left.length % stage.world_size
        windows = order.windows(divide(left, stage.world_size)[self._rank])
        place = Place(*locate(windows, stage.long if is_long else stage.short))
        return Plan(order, windows, place, steps_of(left.length, stage, self._options))

    def _window_bytes(self) -> int:
        total = self._catalog.total_bytes
        usual = self._order(self._position).window_bytes(total // self._world_size)
        chunks = MIN_WINDOW_CHUNKS if self._position.shuffle else 1
        return max(usual, chunks * int(self._catalog.weights.max()))

    def _prefetch_bytes(self) -> int:
        catalog = self._catalog
        share = catalog.total_bytes // self._world_size
        # Each request under way takes memory, so more data must not mean ever more of them.
        wanted = max(self._window_bytes(), min(MAX_WINDOW_BYTES, share // WINDOWS_PER_EPOCH))
        ranks = self._ranks_per_host()
        return min(wanted, prefetch_distance(catalog.store, catalog.total_bytes, readers=ranks))

    def _ranks_per_host(self) -> int:
        local = os.environ.get("LOCAL_WORLD_SIZE", "")  # torchrun sets it
        return (
            min(self._world_size, int(local) if local.isdecimal() else _USUAL_RANKS_PER_HOST) or 1
        )

    def _prefetcher(self, plan: Plan, distance: int) -> Prefetcher:
        shards = self._catalog.shards
        pieces = (window.pieces[["shard", "chunk"]].tolist() for window in plan.remaining_windows())
        chunks = ((shards[shard], chunk) for shard, chunk in itertools.chain.from_iterable(pieces))
        return Prefetcher(chunks, distance)

    def _working_bytes(self, ahead: int) -> int:
        """How much of the cache one rank has in use at a time, if it fetches that far ahead."""
        raise NotImplementedError

    def _declare_loop(self) -> None:
        if self._epoch_aware:
            blobs = [shard.blob for shard in self._catalog.shards]
            ranks, ahead = self._ranks_per_host(), self._prefetch_bytes()
            window_bytes = self._working_bytes(ahead) * ranks
            shorter = {ahead >> halvings for halvings in range(10)}
            windows = ((it * ranks, self._working_bytes(it) * ranks) for it in shorter)
            self._catalog.store.declare_loop(blobs, window_bytes=window_bytes, windows=windows)


def _check_place(catalog: ChunkCatalog, position: Position) -> None:
    """As far as that needs no counting which resuming would not need."""
    place = position.place
    if any(stage.long for stage in position.stages) and (not place or catalog.is_counted):
        check_reach(position.stages, int(catalog.first_samples()[-1]))
    for shard, chunk, offset in place.anchors if place else ():
        if shard >= len(catalog.shards) or not catalog.shards[shard].may_resume(chunk, offset):
            raise DamageError(f"shard {shard} has no chunk {chunk} that starts at {offset}")
