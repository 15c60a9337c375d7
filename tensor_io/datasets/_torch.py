"""A loader as PyTorch's IterableDataset.

A DataLoader gives each of its workers a copy of the dataset, and drops the copies after each epoch.
Here the first worker runs the loader, with as many workers of its own, and the others stay idle. So
each shard is unpacked once, and the order and the state do not depend on the number of workers.
"""

import json
import multiprocessing
import os
from collections.abc import Iterator, Mapping
from operator import itemgetter
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from ._arguments import whole_number
from ._frameworks import (
    Callers,
    batch_size_around,
    distributed_place,
    find_callers,
    lightning_epoch,
    require_true_states,
    require_undivided,
)

_TRAIL_STATES = 64  # a DataLoader draws at most this many batches before it delivers them
_SPARE_STATE_BYTES = 2**14
_SPARE_BYTES_FOR_RANKS = 2**19  # for a state that has counts for each rank
_TOKEN, _DRAWN, _PHASE, _PID, _STEERED, _HAS_STATE = range(6)
# The next pass goes on from the last state; is the next epoch if this one has drawn a batch; or is
# the next epoch in any case, since torchdata restores a pass even if it had ended.
_READY, _RUNNING, _RESTORED = range(3)


class _Trail:
    """The states after the latest batches of a pass, in memory that the workers share."""

    def __init__(self, state: Mapping[str, Any], spare_bytes: int) -> None:
        self._slot_bytes = 2 * len(json.dumps(state)) + spare_bytes
        self._slots: Any = multiprocessing.RawArray("c", _TRAIL_STATES * self._slot_bytes)
        self.words: Any = multiprocessing.RawArray("q", 6)
        self.restart(state, _READY)

    def restart(self, state: Mapping[str, Any], phase: int) -> int:
        """Returns a token. A pass with an earlier one may no longer write."""
        self.words[_TOKEN] += 1
        self.write(0, state)
        self.words[_PHASE], self.words[_PID] = phase, os.getpid()
        return self.words[_TOKEN]

    def write(self, drawn: int, state: Mapping[str, Any]) -> None:
        if len(text := json.dumps(state).encode() + b"\0") > self._slot_bytes:
            raise ValueError("the loader's state is too large to share; lower shuffle_bytes")
        start = drawn % _TRAIL_STATES * self._slot_bytes
        self._slots[start : start + len(text)] = text
        self.words[_DRAWN] = drawn

    def read(self, drawn: int) -> dict[str, Any]:
        start = drawn % _TRAIL_STATES * self._slot_bytes
        return json.loads(self._slots[start : start + self._slot_bytes].partition(b"\0")[0])


class TorchBatches(IterableDataset):
    """Made by `to_torch`. Each pass is the next epoch, in whichever process it runs."""

    def __init__(
        self,
        data: Any,
        batch_size: int | None,
        rank: int | None,
        world_size: int | None,
        options: dict[str, Any],
    ) -> None:
        if (rank is None) != (world_size is None):
            raise ValueError("give both rank and world_size, or neither to have them found")
        if batch_size is None and options.get("collate"):
            raise ValueError("collate makes batches; give a batch_size too")
        single = {"batch_size": 1, "collate": itemgetter(0)}
        self._data = data
        self._options = options | (single if batch_size is None else {"batch_size": batch_size})
        self._given_place = None if world_size is None else (rank, world_size)
        self._found_place: tuple[int, int] | None = None  # for a spawned worker
        self._accelerate: Callers | None = None
        # Lightning's epoch, or why it cannot be followed, and whether it reads a batch ahead.
        self._lightning: tuple[int | Exception | None, bool] = None, False
        self._is_restored = self._is_behind = False
        self._items_a_batch = 1  # of the DataLoader
        self._outrun_state: dict[str, Any] | None = None  # of a pass that may not write the trail
        spare = _SPARE_BYTES_FOR_RANKS if options.get("epoch_samples") else _SPARE_STATE_BYTES
        self._trail = _Trail(self._new_loader().state_dict(), spare)
        for finish in data._node().finishers():
            if finish.skips:
                finish.skipped.share()

    def _notice(self) -> Callers:
        callers = find_callers()
        if callers.is_accelerate:
            if not self._accelerate or callers.dealt_to > 1:  # not every call shows the number
                self._accelerate = Callers(
                    dealt_to=callers.dealt_to, draws_per_step=callers.draws_per_step
                )
            self._accelerate.skipped_steps = callers.skipped_steps
            require_undivided(callers, self._given_place[1] if self._given_place else 1)
            require_true_states(callers)
        return callers

    def _notice_pass(self) -> None:
        """A spawned worker sees none of the callers, and keeps what it was sent."""
        self._notice_lightning(callers := self._notice())
        known = self._items_a_batch if get_worker_info() else 1
        self._items_a_batch = callers.dealt_batch_size or batch_size_around(self) or known

    def _notice_lightning(self, callers: Callers) -> None:
        if callers.lightning_loop:
            has_state = bool(self._trail.words[_HAS_STATE]) or callers.is_torchdata
            # It reads a batch ahead of the step if it does not know the length.
            reads_ahead = not hasattr(self._data, "__len__")
            try:
                self._lightning = lightning_epoch(callers, has_state=has_state), reads_ahead
            except RuntimeError as error:
                self._lightning = error, reads_ahead

    def __getstate__(self) -> dict[str, Any]:
        self._notice_pass()
        return vars(self) | {"_found_place": distributed_place()}

    def _new_loader(self, **options: Any) -> Any:
        is_dealt = self._accelerate and self._accelerate.dealt_to > 1
        found = (0, 1) if is_dealt else self._found_place or distributed_place()
        rank, world_size = self._given_place or found
        return self._data.loader(**options | self._options, rank=rank, world_size=world_size)

    def _loader_for_next_pass(self, **options: Any) -> Any:
        loader, words = self._new_loader(**options), self._trail.words
        loader.load_state_dict(state := self._trail.read(words[_DRAWN]))
        if words[_PHASE] == _RESTORED or (words[_PHASE] == _RUNNING and words[_DRAWN]):
            loader._choose_epoch(state["epoch"] + 1)
        return loader

    def __len__(self) -> int:
        """The number of batches in a whole epoch, on each rank, if that is known."""
        callers = self._notice()
        if not hasattr(self._data, "__len__"):
            raise TypeError("the number of batches that a filter, pack or mix gives is not known")
        if callers.lightning_loop or callers.is_accelerate:  # their schedules depend on it
            len(self._data)
        return len(self._new_loader())

    @property
    def epoch(self) -> int:
        """The epoch under way or, between epochs, the next one."""
        state = self._trail.read(self._trail.words[_DRAWN])
        return state["epoch"] + state["finished"]

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A state just loaded for that epoch keeps its place."""
        epoch, words = whole_number("epoch", epoch, at_least=0), self._trail.words
        is_automatic = self._notice().is_accelerate_pass  # it counts from 0, also after a resume
        if not (is_automatic and words[_STEERED]):
            words[_STEERED] |= not is_automatic
            loader = self._new_loader()
            loader.load_state_dict(state := self._trail.read(words[_DRAWN]))
            loader._begun = words[_PHASE] != _READY or (state["finished"] and words[_DRAWN] > 0)
            loader._choose_epoch(epoch)
            self._trail.restart(loader.state_dict(), _READY)

    def state_dict(self, *, consumed: int | None = None) -> dict[str, Any]:
        """The place after the last batch that the training loop received.

        A DataLoader's workers and Accelerate read ahead. Under those, pass the number of batches
        `consumed` in this pass, or use torchdata's StatefulDataLoader.
        """
        words = self._trail.words
        drawn, callers = words[_DRAWN], find_callers()
        if _is_idle_worker():
            return {}
        if consumed is None:
            is_ahead = words[_PID] != os.getpid() or self._accelerate is not None
            if is_ahead and drawn and not callers.is_torchdata:
                raise RuntimeError(
                    "batches are being read ahead of the training loop; pass the number received "
                    "in this pass as state_dict(consumed=...), or use a StatefulDataLoader"
                )
            if callers.is_torchdata and self._outrun_state:
                return self._outrun_state
            return self._trail.read(max(0, drawn - self._is_behind))
        wanted = whole_number("consumed", consumed, at_least=0)
        if self._accelerate and (draws := self._accelerate.draws_per_step) > 1:
            wanted = drawn if drawn < wanted * draws < drawn + draws else wanted * draws
        if not 0 <= drawn - wanted < _TRAIL_STATES - 1:
            raise ValueError(
                f"consumed is {consumed}, but this pass has drawn {drawn} batches in this rank; "
                "count from where the pass began. Under Accelerate, ask on the main process"
            )
        return self._trail.read(wanted)

    def load_state_dict(self, state: Any, *, check_versions: bool = True) -> None:
        """Make the next pass go on from a state of this, or of the same data's `loader`."""
        if _is_idle_worker():
            return
        loader = self._new_loader()
        loader.load_state_dict(state, check_versions=check_versions)
        self._trail.restart(loader.state_dict(), _READY)
        self._trail.words[_STEERED] = self._trail.words[_HAS_STATE] = True
        self._is_restored, self._outrun_state = find_callers().is_torchdata, None

    def __iter__(self) -> Iterator[Any]:
        if _is_idle_worker():
            return iter(())
        self._notice_pass()
        self._outrun_state = None
        lightning_epoch, self._is_behind = self._lightning
        if isinstance(lightning_epoch, Exception):
            return _raise(lightning_epoch)
        workers = info.num_workers if (info := get_worker_info()) and info.num_workers > 1 else 0
        loader = self._loader_for_next_pass(workers=workers)
        phase, self._is_restored = _RESTORED if self._is_restored else _RUNNING, False
        if lightning_epoch is not None:
            loader._choose_epoch(lightning_epoch)
        elif loader.state_dict()["finished"]:
            loader._choose_epoch(loader.epoch - (phase == _RESTORED))
        return _Recorded(self, loader, self._trail.restart(loader.state_dict(), phase))


def _raise(error: Exception) -> Iterator[Any]:
    """Lightning hides an error that comes before the first batch is asked for."""
    raise error
    yield


class _Recorded:
    """A loader's iterator that leaves in the trail its state after each DataLoader's batch."""

    def __init__(self, owner: TorchBatches, loader: Any, token: int) -> None:
        self._owner, self._loader, self._token = owner, loader, token
        self._items, self._taken, self._drawn = iter(loader), 0, 0
        self._failure: Exception | None = None

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self._failure:
            raise self._failure
        size = self._owner._items_a_batch
        try:
            item = next(self._items)
        except StopIteration:
            self._owner._is_behind = False
            self._drawn = -(-self._taken // size)
            self._record(_READY)
            self._require_skipping_done()
            raise
        except BaseException as error:
            # A worker draws on before its error is seen, and a new pass would miss those batches.
            self._failure = error if isinstance(error, Exception) and get_worker_info() else None
            if (words := self._owner._trail.words)[_TOKEN] == self._token:
                words[_PHASE] = _READY
            raise
        self._taken += 1
        if self._taken % size == 0:
            self._drawn += 1
            self._record(_RUNNING)
        return item

    def _record(self, phase: int) -> None:
        trail, state = self._owner._trail, self._loader.state_dict()
        if trail.words[_TOKEN] == self._token:
            trail.write(self._drawn, state)
            trail.words[_PHASE] = phase
        else:  # torchdata starts a pass when first asked for a state, and so before set_epoch
            self._owner._outrun_state = state

    def _require_skipping_done(self) -> None:
        dealer = self._owner._accelerate
        if dealer and (steps := -(-self._drawn // dealer.draws_per_step)) < dealer.skipped_steps:
            raise RuntimeError(
                f"{dealer.skipped_steps} batches are to be skipped, and the epoch has {steps}, so "
                "samples would come twice; Trainer can resume data with no length only in its "
                "first epoch. Set ignore_data_skip=True to accept that"
            )


def _is_idle_worker() -> bool:
    return bool((info := get_worker_info()) and info.id)
