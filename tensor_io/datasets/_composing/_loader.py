"""Batches from a pipeline.

No rank can know how much a filter or a packer would leave of another rank's data. So every rank
follows the one sequence and keeps its part of each step. That needs no messages between ranks,
gives them equal numbers of batches, and makes one state valid for any number of them.
"""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any

from ..._validation import DamageError, require
from .._arguments import LoaderOptions, whole_number
from .._order import PIPELINE_FORMAT, check_state_version, count_in, damaged_state
from .._pipeline import NO_BATCH, Batches, Dropped, Pool
from ._nodes import Item, Node, Order, Plan, Run


@dataclasses.dataclass(frozen=True, slots=True)
class _Position:
    order: Order
    mark: Any = None
    progress: int = 0  # batches since the loader was made or its state loaded
    finished: bool = False

    @property
    def epoch(self) -> int:
        return self.order.epoch

    def at_start_of(self, epoch: int) -> "_Position":
        return _Position(self.order._replace(epoch=epoch))


class PipelineLoader(Batches):
    """Made by `Pipeline.loader`. It is used as a `Loader` is, but has no length."""

    def __init__(
        self, node: Node, collate: Callable[[list], Any], *, workers: int = 0, **options: Any
    ) -> None:
        self._options = checked = LoaderOptions.checked(**options)
        super().__init__(_Position(Order(checked.seed, checked.shuffle, checked.shuffle_bytes, 0)))
        self._plan = Plan(epoch_aware=checked.epoch_aware)
        self._reader, self._collate = node.reader(self._plan), collate
        self._workers = whole_number("workers", workers, at_least=0)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed out: small, JSON-able, and valid for every rank."""
        position = self._position
        place = self._reader.save(position.order, position.mark)
        head = {"format": PIPELINE_FORMAT, "version": 1, "finished": position.finished}
        return head | position.order._asdict() | {"place": place}

    def load_state_dict(self, state: Mapping[str, Any], *, check_versions: bool = True) -> None:
        """Go on from a saved place. The batch size, the ranks and the workers may differ."""
        check_state_version(state, PIPELINE_FORMAT)
        try:
            seed, epoch = (count_in(require(state, name)) for name in ("seed", "epoch"))
            size = require(state, "shuffle_bytes")
            order = Order(seed, bool(require(state, "shuffle")), size and count_in(size), epoch)
            mark = self._reader.load(require(state, "place"), check_versions=check_versions)
            self._resume_at(_Position(order, mark, finished=bool(require(state, "finished"))))
        except DamageError as cause:
            raise damaged_state(cause) from cause

    def _batches_from(self, position: _Position) -> Generator[tuple[Any, _Position]]:
        order, progress = position.order, position.progress
        with Pool(partial(self._work, order), self._workers) as pool:
            items = self._reader.items(Run(self._plan, order, pool), position.mark)
            with closing(items):
                for mark, (batch, dropped) in pool.map(self._jobs(items)):
                    for each in dropped:
                        self._plan.note(each)
                    progress += 1
                    yield batch[0] if batch else NO_BATCH, _Position(order, mark, progress)

    def _jobs(self, items: Iterator[Item]) -> Iterator[tuple[Any, tuple[bool, list]]]:
        """For each step, the mark after it and this rank's items."""
        rank, ranks = self._options.rank, self._options.world_size
        for step in self._steps(items):
            own = step[len(step) * rank // ranks : len(step) * (rank + 1) // ranks]
            yield step[-1].mark, (True, [item[:3] for item in own])

    def _steps(self, items: Iterator[Item]) -> Iterator[list[Item]]:
        """The items of one batch on every rank, and at least one for each rank."""
        ranks, drop_last = self._options.world_size, self._options.drop_last
        size = self._options.batch_size * ranks
        spare = ranks if 1 < ranks < size and not drop_last else 0
        held: list[Item] = []
        while True:
            held += itertools.islice(items, size + spare - len(held))
            if len(held) < (size if drop_last else ranks):
                break
            # Too few would be left for a last step, so this one gives some up.
            count = len(held) - ranks if size < len(held) < size + spare else size
            yield held[:count]
            held = held[count:]
        if held and not drop_last:
            warnings.warn(
                f"the epoch's last {len(held)} samples are left out, because they cannot make a "
                f"batch for each of {ranks} ranks; use a batch_size above 1, or accept this with "
                "drop_last=True",
                stacklevel=2,
            )

    def _work(self, order: Order, job: tuple[bool, list]) -> Any:
        """What a worker does: make a batch, or apply the steps before a filter or a packer."""
        is_batch, block = job
        if not is_batch:
            return self._plan.apply_to_block(order, block)
        results = [self._plan.apply(order, *each) if each[2] else each[0] for each in block]
        samples = [each for each in results if type(each) is not Dropped]
        # Several ranks must stay in step, even if errors have emptied one's batch.
        batch = [self._collate(samples)] if samples or self._options.world_size > 1 else []
        return batch, [each for each in results if type(each) is Dropped]
