"""The loader's order as lists of indexes, for PyTorch's DataLoader."""

import dataclasses
import itertools
import multiprocessing
import multiprocessing.context
import secrets
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, Self

from .._arguments import whole_number
from .._frameworks import (
    Callers,
    dataset_beside,
    distributed_place,
    explain_draw,
    find_callers,
    lightning_epoch,
    require_known_epoch,
    require_undivided,
)
from .._order import Plan, Position
from .._shards import CHUNK_BYTES, ChunkCatalog, Prefetcher
from ._steps import indexes_of
from ._stream import Broken
from ._streamed import Feed, StreamedEpochs

MAX_BATCHES_AHEAD = 2**14  # that a DataLoader may have drawn and not delivered
_FAILURE_SLOTS = 1024


class PlannedBatch(list[int]):
    """Indexes that come in an order which is known to be kind to the cache."""

    label: tuple[int, int]  # a token for the sampler's iteration, and the batch's number in it
    epoch: tuple[int, int]  # the seed and the epoch, for the samples' seeds
    carried: tuple[list[Any], list[int]] | None = None  # the samples, and their origins


class TwinIndex(int):
    """An index in the catalog's twin, to which a state has moved the sampler."""


class FailureNotice:
    """Which of the latest batches could not be read, here or in a DataLoader's workers.

    A DataLoader tells its sampler nothing, so this is how the sampler tells an error from a break.
    """

    def __init__(self) -> None:
        self._slots: Any = Counter()

    def share(self) -> None:
        if isinstance(self._slots, Counter):
            self._slots = multiprocessing.RawArray("q", _FAILURE_SLOTS)

    def post(self, label: tuple[int, int]) -> None:
        self._slots[label[1] % _FAILURE_SLOTS] = sum(label)

    def has(self, label: tuple[int, int]) -> bool:
        return label[1] >= 0 and self._slots[label[1] % _FAILURE_SLOTS] == sum(label)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) if multiprocessing.context.get_spawning_popen() else {"_slots": Counter()}


class _Draws:
    """A sampler's iterator, which counts the batches that have reached the training loop.

    A DataLoader with workers draws some batches at once. Then it asks for one more each time that
    it delivers one, even when there are no more.
    """

    def __init__(self, batches: Callable[["_Deliveries"], Iterator[list[int]]]) -> None:
        self._deliveries = _Deliveries()
        self._batches, self._is_filling, self._is_direct = batches(self._deliveries), True, True

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> list[int]:
        deliveries = self._deliveries
        if self._is_filling:
            self._is_filling, self._is_direct = explain_draw()
            deliveries.lag |= self._is_filling
        batch = next(self._batches, None)
        deliveries.count += not self._is_filling
        if batch is None:
            deliveries.lag &= self._is_direct  # another iterator would not pass the requests on
            raise StopIteration
        return batch


@dataclasses.dataclass(slots=True)
class _Deliveries:
    count: int = 0
    lag: bool = False  # behind the draws


class BatchSampler(StreamedEpochs):
    """Made by `Dataset.batch_sampler`. Each iteration is one epoch, in the loader's order."""

    def __init__(
        self, catalog: ChunkCatalog, failures: FailureNotice | None = None, **options: Any
    ) -> None:
        if failures is None:  # Lightning is making a copy, around a sampler of its own
            raise ValueError(
                "a batch_sampler cannot take another sampler; give it its rank and world_size, and "
                "set use_distributed_sampler=False in Lightning's Trainer"
            )
        self._carries = False  # whether its batches bring their samples with them
        super().__init__(catalog, **options)
        self._trail: deque[Position] = deque(maxlen=MAX_BATCHES_AHEAD)  # after each batch drawn
        self._drawn = 0
        self._deliveries = _Deliveries()
        self._failures, self._token = failures, -1
        self._draws_per_step: int | None = None  # under Accelerate

    @property
    def batch_size(self) -> int:
        """With `drop_last`, how Accelerate evens out its processes' last batches."""
        return self._batch_size

    @property
    def drop_last(self) -> bool:
        return self._drop_last

    @property
    def sampler(self) -> "BatchSampler":
        """Itself. Frameworks call `set_epoch` on a batch sampler's `sampler`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch. A state just loaded for that epoch keeps its place."""
        # Lightning may call this after its pass has started, which has asked for the epoch itself.
        if not (callers := find_callers()).lightning_loop:
            if not self._is_steered:
                require_known_epoch(callers)
            self._return_to_failure()
            super().set_epoch(epoch)

    def _follow(self, callers: Callers) -> None:
        require_undivided(callers, self._world_size)
        self._draws_per_step = callers.draws_per_step if callers.is_accelerate else None
        has_state = self._is_steered or callers.is_torchdata
        epoch = lightning_epoch(callers, has_state=has_state)
        if epoch is not None and (self._begun or epoch != self.epoch):
            self._choose_epoch(epoch)
        if callers.lightning_loop and self._world_size == 1 and distributed_place()[1] > 1:
            warnings.warn(
                "all ranks read the same batches; give batch_sampler its rank and world_size",
                stacklevel=2,
            )

    def __iter__(self) -> Iterator[list[int]]:
        reads_catalog = getattr(dataset_beside(self), "_catalog", None) is self._opened
        return _Draws(partial(self._batches, reads_catalog))

    def _batches(self, reads_catalog: bool, deliveries: _Deliveries) -> Iterator[list[int]]:
        """`reads_catalog`: the batches go straight to a dataset of the same catalog."""
        self._return_to_failure()
        self._deliveries = deliveries
        self._follow(find_callers())
        position, iteration = self._begin()
        self._token = token = secrets.randbits(62) + 1
        self._position = position = dataclasses.replace(position, place=None)
        self._trail.clear()
        self._trail.append(position)
        self._drawn = 0
        if (carries := reads_catalog and self._should_carry()) != self._carries:
            self._carries = carries
            self._declare_loop()
        plan = self._plan(position)
        with self._carrying(plan) if carries else self._listing(plan) as next_batch:
            for number, (own, long, short) in enumerate(plan.steps):
                try:
                    batch = next_batch(own)
                except BaseException:
                    self._failures.post((token, number))
                    raise
                batch.label, batch.epoch = (token, number), (position.seed, position.epoch)
                position = position.after(long, short, None)
                if iteration == self._iteration:
                    self._position, self._drawn = position, self._drawn + 1
                    self._trail.append(position)
                yield batch
        if iteration == self._iteration:
            self._position = self._trail[-1] = dataclasses.replace(position, finished=True)

    def _should_carry(self) -> bool:
        """Whether to read the samples here. Otherwise each worker unpacks every shard for itself,
        and the blocks that workers have yet to read take the room of those that could stay.
        """
        catalog, shard = self._catalog, self._catalog.shards[0]
        overflows = not (catalog.store.is_local or shard.fits_cache)
        return catalog is self._opened and (overflows or shard.needs_earlier_chunks)

    @contextmanager
    def _carrying(self, plan: Plan) -> Iterator[Callable[[int], PlannedBatch]]:
        catalog = self._catalog

        def next_batch(count: int) -> PlannedBatch:
            samples, origins = feed.take(count)
            batch = PlannedBatch(indexes_of(catalog, origins))
            if Broken not in map(type, samples):  # which the dataset will come upon itself
                batch.carried = samples, origins
            return batch

        with closing(self._runs(plan)) as runs:
            feed = Feed(runs, plan.place)
            yield next_batch

    @contextmanager
    def _listing(self, plan: Plan) -> Iterator[Callable[[int], PlannedBatch]]:
        # Workers see what this process fetches only if it reaches the disk.
        helps = self._catalog.store.config.disk_bytes or not self._deliveries.lag
        distance = max(self._window_bytes(), self._prefetch_bytes())
        distance = min(distance, self._catalog.store.prefetch_bytes)
        with self._prefetcher(plan, distance) as prefetcher:
            parts = self._indexes(plan, prefetcher if helps else None)
            indexes = itertools.chain.from_iterable(parts)
            yield lambda count: PlannedBatch(itertools.islice(indexes, count))

    def _indexes(self, plan: Plan, prefetcher: Prefetcher | None) -> Iterator[list[int]]:
        """Fetches the next window bit by bit as this one is handed out."""
        catalog = self._catalog
        advance = prefetcher.advance if prefetcher else lambda: None
        advance()
        for window in plan.remaining_windows():
            pieces, length, done, passed = window.pieces, window.length, 0, 0
            bases = catalog.first_samples()[catalog.first_chunk[pieces["shard"]] + pieces["chunk"]]
            step = max(1, length // len(pieces))
            for owners, ordinals in plan.order.positions(window, pieces["stop"] - pieces["first"]):
                stored, given = bases[owners] + ordinals, catalog.given_index
                indexes = (
                    stored if given is None or not plan.order.shuffle else given[stored]
                ).tolist()
                if catalog is not self._opened:
                    indexes = list[int](map(TwinIndex, indexes))
                for start in range(0, len(indexes), step):
                    yield (part := indexes[start : start + step])
                    done += len(part)
                    for _ in range(passed, passed := len(pieces) * done // length):
                        advance()
            for _ in range(passed, len(pieces)):  # a window may be empty
                advance()

    def state_dict(self, *, consumed: int | None = None) -> dict[str, Any]:
        """The place after the last batch that the training loop received.

        A DataLoader with workers draws batches before it delivers them, and that is allowed for.
        If anything else reads ahead, pass the number of batches `consumed` in this iteration.
        """
        if consumed is None:
            if self._begun and self._draws_per_step and not find_callers().is_torchdata:
                raise RuntimeError(
                    "Accelerate reads ahead of the training loop; pass the number of batches "
                    "received in this pass as state_dict(consumed=...)"
                )
            return super().state_dict()
        drawn = whole_number("consumed", consumed, at_least=0) * (
            draws := self._draws_per_step or 1
        )
        return self._saved(self._after(self._drawn if 0 < drawn - self._drawn < draws else drawn))

    def _current(self) -> Position:
        if not self._begun or not (self._deliveries.lag or self._has_failed()):
            return self._position
        return self._after(self._delivered())

    def _delivered(self) -> int:
        deliveries = self._deliveries
        count = min(deliveries.count, self._drawn) if deliveries.lag else self._drawn
        return count - self._failures.has((self._token, count - 1))

    def _has_failed(self) -> bool:
        undelivered = range(self._delivered(), self._drawn + 1)
        return any(self._failures.has((self._token, number)) for number in undelivered)

    def _return_to_failure(self) -> None:
        if self._begun and self._has_failed():
            self._move_to(self._current())

    def _after(self, consumed: int) -> Position:
        trail, drawn = (self._trail, self._drawn) if self._begun else ([self._position], 0)
        if not 0 <= drawn - consumed < len(trail):
            raise ValueError(
                f"consumed is {consumed}, but this iteration has drawn {drawn} batches; "
                "count from where the iteration began, and give the latest count"
            )
        return trail[consumed - drawn - 1]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_deliveries": _Deliveries(), "_position": self._current()}

    def _working_bytes(self, ahead: int) -> int:
        if self._carries:
            return super()._working_bytes(ahead)
        # Blocks are fetched a window early, and workers lag behind the sampler. Samples that cross
        # blocks keep them in use for one window more.
        catalog = self._catalog
        crossing = len(catalog.weights) > len(catalog.shards)
        rounding = max(1, catalog.shards[0].blob.block_size / CHUNK_BYTES)
        return int(self._window_bytes() * (2.5 + crossing * 0.9) * rounding)
