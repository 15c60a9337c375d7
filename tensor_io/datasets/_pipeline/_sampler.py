"""The loader's order as lists of indexes, for PyTorch's DataLoader."""

import dataclasses
import itertools
import multiprocessing
import multiprocessing.context
import secrets
import warnings
from collections import deque
from collections.abc import Iterator
from typing import Any

from .._arguments import whole_number
from .._frameworks import (
    Callers,
    distributed_place,
    find_callers,
    lightning_epoch,
    require_undivided,
)
from .._order import Epochs, Plan, Position
from .._shards import CHUNK_BYTES, ChunkCatalog, Prefetcher

MAX_BATCHES_AHEAD = 2**14  # that a DataLoader may have drawn and not delivered


class PlannedBatch(list[int]):
    """Indexes that come in an order which is known to be kind to the cache."""

    label: tuple[int, int]  # a token for the sampler's iteration, and the batch's number in it
    epoch: tuple[int, int]  # the seed and the epoch, for the samples' seeds


class TwinIndex(int):
    """An index in the catalog's twin, to which a state has moved the sampler."""


class FailureNotice:
    """The label of the last batch that could not be read, here or in a DataLoader's worker.

    A DataLoader tells its sampler nothing, so this is how the sampler tells an error from a break.
    """

    def __init__(self) -> None:
        self._label: Any = [0, 0]

    def share(self) -> None:
        if isinstance(self._label, list):
            self._label = multiprocessing.RawArray("q", 2)

    def post(self, label: tuple[int, int]) -> None:
        self._label[:] = label

    def failed_batch(self, token: int) -> int | None:
        posted, number = self._label[:]
        return number if posted == token else None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) if multiprocessing.context.get_spawning_popen() else {"_label": [0, 0]}


class BatchSampler(Epochs):
    """Made by `Dataset.batch_sampler`. Each iteration is one epoch, in the loader's order."""

    def __init__(self, catalog: ChunkCatalog, failures: FailureNotice, **options: Any) -> None:
        super().__init__(catalog, **options)
        self._trail: deque[Position] = deque(maxlen=MAX_BATCHES_AHEAD)  # after each batch drawn
        self._drawn = 0
        self._consumer: dict[str, Any] | None = None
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
        if not find_callers().lightning_loop:
            self._return_to_failure()
            super().set_epoch(epoch)

    def _follow(self, callers: Callers) -> None:
        require_undivided(callers, self._world_size)
        iterator = getattr(callers.data_loader, "__dict__", {})
        # torchdata asks for the state as it draws each batch, and keeps it until that is delivered.
        is_ahead = iterator.get("_num_workers") and not callers.is_torchdata
        # Holding the attributes and not the iterator lets that stop its workers after a `break`.
        self._consumer = iterator if is_ahead else None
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
        self._return_to_failure()
        self._follow(find_callers())
        position, iteration = self._begin()
        self._token = token = secrets.randbits(62) + 1
        self._position = position = dataclasses.replace(position, place=None)
        self._trail.clear()
        self._trail.append(position)
        self._drawn = 0
        plan = self._plan(position)
        # Workers see what this process fetches only if it reaches the disk.
        helps = self._catalog.store.config.disk_bytes or self._consumer is None
        distance = max(self._window_bytes(), self._prefetch_bytes())
        distance = min(distance, self._catalog.store.prefetch_bytes)
        with self._prefetcher(plan, distance) as prefetcher:
            indexes = itertools.chain.from_iterable(
                self._indexes(plan, prefetcher if helps else None)
            )
            for number, (own, long, short) in enumerate(plan.steps):
                try:
                    batch = PlannedBatch(itertools.islice(indexes, own))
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
        if not self._begun or (self._consumer is None and not self._has_failed()):
            return self._position
        return self._after(self._delivered())

    def _delivered(self) -> int:
        """PyTorch never tells a sampler which batches have reached the user, but it counts them."""
        if self._consumer is None:
            return self._drawn - (self._failures.failed_batch(self._token) == self._drawn - 1)
        if "_num_yielded" not in self._consumer:
            raise RuntimeError(
                "this version of PyTorch does not show how many batches it has delivered; "
                "pass that number as state_dict(consumed=...)"
            )
        return self._consumer["_num_yielded"]

    def _has_failed(self) -> bool:
        failed = self._failures.failed_batch(self._token)
        return failed is not None and failed >= self._delivered()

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
        return vars(self) | {"_consumer": None, "_position": self._current()}

    def _working_bytes(self, ahead: int) -> int:
        # Blocks are fetched a window early, and workers lag behind the sampler. Samples that cross
        # blocks keep them in use for one window more.
        catalog = self._catalog
        crossing = len(catalog.weights) > len(catalog.shards)
        rounding = max(1, catalog.shards[0].blob.block_size / CHUNK_BYTES)
        return int(self._window_bytes() * (2.5 + crossing * 0.9) * rounding)
