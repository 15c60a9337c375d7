"""Which training frameworks are calling.

They deal batches out, read ahead and count epochs, each in its own way, and tell a dataset or a
sampler none of it. Only the stack shows what stands between a loader and the training loop.
"""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

_DATA_LOADER = "torch.utils.data.dataloader"
_LIGHTNING = ("lightning.pytorch.loops", "pytorch_lightning.loops")


@dataclass(slots=True)
class Callers:
    is_torchdata: bool = False
    is_accelerate: bool = False
    is_accelerate_pass: bool = False  # a prepared DataLoader is being iterated
    dealt_to: int = 1  # how many processes Accelerate divides the batches among
    draws_per_step: int = 1  # how many batches it takes for one step of them all
    dealt_batch_size: int | None = None  # if it has wrapped an IterableDataset
    skipped_steps: int = 0  # that it reads and drops, in order to resume
    accelerate_loader: Any = None  # the StatefulDataLoader that it has made, if it has
    lightning_loop: Any = None  # Lightning's innermost loop


def find_callers() -> Callers:
    callers, frame = Callers(), sys._getframe(1)
    if "torch" not in sys.modules:
        return callers
    while frame := frame.f_back:
        module = frame.f_globals.get("__name__") or ""
        if module.startswith("torchdata."):
            callers.is_torchdata = True
        elif module == "accelerate.data_loader":
            _note_accelerate(callers, frame.f_locals.get("self"), frame.f_code.co_name)
        elif module.startswith(_LIGHTNING) and callers.lightning_loop is None:
            owner = frame.f_locals.get("self")
            callers.lightning_loop = owner if hasattr(owner, "trainer") else None
    return callers


class Draw(NamedTuple):
    """Why a sampler is being asked for a batch."""

    is_ahead: bool  # a DataLoader is filling its workers' queues, before it is asked for any
    is_direct: bool  # no other iterator stands between the two


def explain_draw() -> Draw:
    """For the `__next__` of a sampler's iterator to call."""
    caller = frame = sys._getframe(2)
    methods = []
    while frame:
        if (module := frame.f_globals.get("__name__") or "") == _DATA_LOADER:
            methods.append(frame.f_code.co_name)
        elif module.startswith("torchdata."):  # it takes the state as it draws, and keeps that
            return Draw(False, False)
        frame = frame.f_back
    is_ahead = "__iter__" in methods and "__next__" not in methods[: methods.index("__iter__")]
    return Draw(is_ahead, caller.f_globals.get("__name__") == _DATA_LOADER)


def _loaders_on_stack() -> Iterator[Any]:
    frame = sys._getframe(1)
    while frame := frame.f_back:
        module = frame.f_globals.get("__name__") or ""
        if module == _DATA_LOADER or module.startswith("torchdata."):
            owner = frame.f_locals.get("self")
            if hasattr(owner, "batch_sampler") and hasattr(owner, "dataset"):
                yield owner


def dataset_beside(sampler: object) -> object:
    """The dataset of the DataLoader that is starting a pass over this very sampler, if one is."""
    return next((it.dataset for it in _loaders_on_stack() if it.batch_sampler is sampler), None)


def batch_size_around(dataset: object) -> int | None:
    """How many of its items make a batch, if a DataLoader is starting a pass over this dataset."""
    return next((it.batch_size or 1 for it in _loaders_on_stack() if it.dataset is dataset), None)


def _note_accelerate(callers: Callers, owner: Any, method: str) -> None:
    callers.is_accelerate = True
    callers.is_accelerate_pass |= method == "__iter__"
    fields = getattr(owner, "__dict__", {})  # its wrappers pass other names on to the DataLoader
    if processes := getattr(fields.get("state", owner), "num_processes", None):
        callers.dealt_to = processes
        callers.draws_per_step = 1 if fields.get("split_batches") else processes
    if "dataset" in fields:
        callers.dealt_batch_size = fields.get("batch_size")
    callers.skipped_steps = fields.get("skip_batches") or callers.skipped_steps
    if fields.get("use_stateful_dataloader"):
        callers.accelerate_loader = fields.get("base_dataloader")


def require_undivided(callers: Callers, world_size: int) -> None:
    if world_size > 1 and callers.dealt_to > 1:
        raise ValueError(
            "Accelerate divides the batches among its processes, and so does world_size, so most "
            "samples would never be seen; leave out rank and world_size, or do not prepare the "
            "DataLoader"
        )


def require_true_states(callers: Callers) -> None:
    if callers.accelerate_loader is not None and callers.dealt_to > 1:
        raise ValueError(
            "with several processes, Accelerate's use_stateful_dataloader saves an "
            "IterableDataset's state at the wrong batch; turn it off, and save "
            "state_dict(consumed=...) on the main process"
        )


def require_known_epoch(callers: Callers) -> None:
    """For a sampler that nobody has told the epoch. Accelerate's wrapper hides its state."""
    is_restored = getattr(callers.accelerate_loader, "next_iter_state", None) is not None
    if is_restored and callers.is_accelerate_pass and distributed_place()[1] > 1:
        raise RuntimeError(
            "Accelerate is resuming, and its checkpoint does not hold the epoch, so samples could "
            "come twice; call set_epoch on the sampler before each pass"
        )


def lightning_epoch(callers: Callers, *, has_state: bool) -> int | None:
    """The epoch that Lightning is training, if it is. It tells only a DistributedSampler."""
    loop = callers.lightning_loop
    if loop is None or loop not in (fit := loop.trainer.fit_loop, fit.epoch_loop):
        return None
    batches = fit.epoch_loop.batch_progress
    if loop.restarting and batches.current.completed and not (has_state or batches.is_last_batch):
        raise RuntimeError(
            "Lightning is resuming in the middle of an epoch, and its checkpoint does not hold the "
            "place in the data, so samples would come twice; use torchdata's StatefulDataLoader "
            "in place of DataLoader"
        )
    # Given a checkpoint of an epoch's last batch, it starts the pass before it counts that epoch.
    epochs, is_at_batch_end = fit.epoch_progress, batches.total.completed < batches.total.processed
    is_uncounted = epochs.total.processed < epochs.total.started and is_at_batch_end
    return epochs.current.processed + (loop.restarting and batches.is_last_batch and is_uncounted)


def distributed_place() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank, world_size = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    return (int(rank), int(world_size)) if rank.isdecimal() and world_size.isdecimal() else (0, 1)
