"""Which training frameworks are calling.

They deal batches out, read ahead and count epochs, each in its own way, and tell a dataset or a
sampler none of it. Only the stack shows what stands between a loader and the training loop.
"""

import os
import sys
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


def dataset_beside(sampler: object) -> object:
    """The dataset of the DataLoader that is starting a pass over this very sampler, if one is."""
    frame = sys._getframe(1)
    while frame := frame.f_back:
        module = frame.f_globals.get("__name__") or ""
        if module == _DATA_LOADER or module.startswith("torchdata."):
            owner = frame.f_locals.get("self")
            if getattr(owner, "batch_sampler", None) is sampler:
                return getattr(owner, "dataset", None)
    return None


def _note_accelerate(callers: Callers, owner: Any, method: str) -> None:
    callers.is_accelerate = True
    callers.is_accelerate_pass |= method == "__iter__"
    fields = getattr(owner, "__dict__", {})  # its wrappers pass other names on to the DataLoader
    if processes := getattr(fields.get("state", owner), "num_processes", None):
        callers.dealt_to = processes
        callers.draws_per_step = 1 if fields.get("split_batches") else processes


def require_undivided(callers: Callers, world_size: int) -> None:
    if world_size > 1 and callers.dealt_to > 1:
        raise ValueError(
            "Accelerate divides the batches among its processes, and so does world_size, so most "
            "samples would never be seen; leave out rank and world_size, or do not prepare the "
            "DataLoader"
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
    return fit.epoch_progress.current.processed


def distributed_place() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank, world_size = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    return (int(rank), int(world_size)) if rank.isdecimal() and world_size.isdecimal() else (0, 1)
