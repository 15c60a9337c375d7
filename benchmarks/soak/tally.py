"""Each reader's counts, in a mapped file so that a kill loses none."""

from pathlib import Path

import numpy as np

WORK = ("reads", "loads", "batches", "epochs")
SURVIVED = ("errors raised", "interrupts", "kills", "freezes")
FAILURES = ("wrong reads", "epochs with lost or repeated samples", "unexpected errors")
_ROW = np.dtype([(name, np.int64) for name in (*WORK, *SURVIVED, *FAILURES, "calls")])


def open_tally(folder: Path, readers: int | None = None) -> np.ndarray:
    """A row for each reader. Given their number, a new one."""
    return np.memmap(folder / "tally", _ROW, "w+" if readers else "r+", shape=readers)
