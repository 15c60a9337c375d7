"""One of the soak's processes: it reads, loads and iterates, checks it all, and is struck.

The reader sets off its own interrupts, kills and freezes, by a timer, so that they land in a call.
"""

import json
import logging
import os
import random
import signal
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import fsspec

from benchmarks.soak import data
from benchmarks.soak.tally import open_tally
from millpond.fs import ObjectChangedError, StoreUnreachableError
from millpond.tensor_io import open_checkpoint, open_dataset

_EXPECTED = (ObjectChangedError, StoreUnreachableError, PermissionError)
_STRIKE_WITHIN_SECONDS = 0.03


class Epochs:
    """A training loop's data. Its state and the samples seen are saved together, as a model's."""

    def __init__(self, url: str, path: Path, seed: int) -> None:
        self._url, self._path, self._seed = url, path, seed
        self._loader = self._batches = None
        self.seen: list[int] = json.loads(path.read_text())["seen"] if path.exists() else []

    def next_batch(self) -> list[dict[str, bytes]] | None:
        """None at the end of an epoch. After an error, the same loader is iterated again."""
        if self._loader is None:
            dataset = open_dataset(f"{self._url}/shards/{{00..{data.SHARDS - 1}}}.tar")
            loader = dataset.loader(16, seed=self._seed, shuffle_bytes=1, collate=list)
            if self._path.exists():
                loader.load_state_dict(json.loads(self._path.read_text())["state"])
            self._loader = loader
        batches, self._batches = self._batches or iter(self._loader), None
        if (batch := next(batches, None)) is not None:
            self._batches = batches
        return batch

    def save(self) -> None:
        assert self._loader is not None
        draft = self._path.with_suffix(".draft")
        draft.write_text(json.dumps({"state": self._loader.state_dict(), "seen": self.seen}))
        draft.replace(self._path)

    def go_back_to_last_save(self) -> None:
        self._loader = self._batches = None


class Reader:
    def __init__(self, folder: Path, url: str, number: int, seed: int, *, is_mortal: bool) -> None:
        self._url, self._dice = url, random.Random(seed)
        self._counts = open_tally(folder)[number]
        self._epochs = Epochs(url, folder / f"state-{number}.json", number)
        self._fs, self._root = fsspec.url_to_fs(f"millpond::{url}")
        self._odds = {"interrupts": 0.1, "freezes": 0.004, "kills": 0.02 * is_mortal, "": 0.9}
        self._due = ""
        signal.signal(signal.SIGALRM, self._strike)

    def take_a_turn(self) -> None:
        job = self._dice.choice([self._read, self._read, self._load, self._batch, self._batch])
        try:
            job()
        except KeyboardInterrupt:
            if job == self._batch:  # it may have come just after the batch did
                self._epochs.go_back_to_last_save()
        except _EXPECTED:
            self._counts["errors raised"] += 1
        except Exception:
            self._fail("unexpected errors", traceback.format_exc())
        self._counts["calls"] += 1

    def _under_fire(self, call: Callable[[], Any]) -> Any:
        (fault,) = self._dice.choices(list(self._odds), list(self._odds.values()))
        try:
            self._due = fault
            if fault:
                signal.setitimer(
                    signal.ITIMER_REAL, self._dice.uniform(1e-5, _STRIKE_WITHIN_SECONDS)
                )
            return call()
        finally:
            self._due = ""
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _strike(self, *_: object) -> None:
        if fault := self._due:
            self._counts[fault] += 1
            if fault == "interrupts":
                raise KeyboardInterrupt
            os.kill(os.getpid(), signal.SIGKILL if fault == "kills" else signal.SIGSTOP)

    def _fail(self, name: str, details: str) -> None:
        self._counts[name] += 1
        print(f"{name}: {details}", file=sys.stderr, flush=True)

    def _read(self) -> None:
        number = self._dice.randrange(data.OBJECTS)
        start, stop = sorted(self._dice.sample(range(data.OBJECT_WORDS + 1), 2))
        if self._dice.random() < 0.3:
            stop = min(stop, start + 500)
        path, span = f"{self._root}/objects/{number}", [n * data.WORD_BYTES for n in (start, stop)]
        read = self._dice.choice([self._fs.cat_file, self._through_a_file])
        if not data.is_one_version(
            self._under_fire(partial(read, path, *span)), number, start, stop
        ):
            self._fail("wrong reads", f"{path} at {span}")
        self._counts["reads"] += 1

    def _through_a_file(self, path: str, start: int, stop: int) -> bytes:
        with self._fs.open(path) as file:
            file.seek(start)
            return b"".join(file.read(min(2**17, stop - at)) for at in range(start, stop, 2**17))

    def _load(self) -> None:
        def load() -> dict[str, Any]:
            with open_checkpoint(f"{self._url}/model.safetensors") as checkpoint:
                return checkpoint.load()

        found = self._under_fire(load)
        if not all((found[str(n)] == data.tensor(n)).all() for n in range(data.TENSORS)):
            self._fail("wrong reads", "the checkpoint")
        self._counts["loads"] += 1

    def _batch(self) -> None:
        batch, seen = self._under_fire(self._epochs.next_batch), self._epochs.seen
        if not all(map(data.is_sample, batch or ())):
            self._fail("wrong reads", "a sample")
        seen += [int(sample["id"]) for sample in batch or ()]
        self._counts["batches"] += bool(batch)
        if batch is None or len(seen) >= data.SHARDS * data.SHARD_SAMPLES:
            self._end_epoch()
        else:
            self._epochs.save()

    def _end_epoch(self) -> None:
        seen = self._epochs.seen
        if not seen:  # the last batch has already ended it
            return
        if sorted(seen) != list(range(data.SHARDS * data.SHARD_SAMPLES)):
            self._fail("epochs with lost or repeated samples", str(sorted(seen)))
        seen.clear()
        self._epochs.save()
        self._counts["epochs"] += 1


def main(folder: str, url: str, number: str, seed: str, mortality: str) -> None:
    logging.getLogger("millpond").setLevel(logging.ERROR)
    sys.unraisablehook = lambda it: it.exc_type is KeyboardInterrupt or sys.__unraisablehook__(it)
    reader = Reader(Path(folder), url, int(number), int(seed), is_mortal=mortality == "mortal")
    while not Path(folder, "stop").exists():
        reader.take_a_turn()


if __name__ == "__main__":
    main(*sys.argv[1:])
