"""Local copies for a process that has no cache folder to keep them in."""

import os
import shutil
import tempfile
import weakref
from contextlib import closing
from functools import partial
from pathlib import Path

from ..._base import raise_if_abandoned, shielded
from ._filling import CHUNK_BYTES
from ._lanes import for_each_file
from ._trees import TreePlan


class TemporaryTree:
    """It is deleted when nothing refers to it any more, or at exit."""

    @shielded
    def __init__(self, plan: TreePlan) -> None:
        self._plan = plan
        self._root = Path(tempfile.mkdtemp(prefix="millpond-"))
        self.path = self._root / plan.folder_name
        remove = weakref.finalize(self, _remove_if_ours, self._root, os.getpid())
        try:
            for name in plan.files:
                (self._root / name).parent.mkdir(parents=True, exist_ok=True)
            for_each_file(self._write, plan.files)
        except BaseException:
            remove()
            raise

    def _write(self, name: str) -> None:
        read_only = partial(os.open, mode=0o444)
        original = self._plan.files[name]
        with closing(original), open(self._root / name, "xb", opener=read_only) as file:
            for start in range(0, original.size, CHUNK_BYTES):
                raise_if_abandoned()
                original.note_done(file.write(original.read(start, start + CHUNK_BYTES)))


def _remove_if_ours(root: Path, maker: int) -> None:
    if os.getpid() == maker:
        shutil.rmtree(root, ignore_errors=True)
