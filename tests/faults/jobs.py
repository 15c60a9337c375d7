"""The work that faults strike. Each job can be taken up again, and checks what it was given."""

from unittest.mock import patch

import fsspec
import numpy as np
from safetensors.numpy import save

from millpond.tensor_io import open_checkpoint, open_dataset
from tests.support.caches import KIB, noise
from tests.support.shards import padding, shard_bytes

BLOCK_SIZE = 64 * KIB


class Job:
    """Reads the files of `files()` from the folder at `url`."""

    def __init__(self, url, settings):
        self.url, self.settings = url, settings

    @classmethod
    def files(cls):
        raise NotImplementedError

    def run(self):
        """To the end, from wherever an error left it."""
        raise NotImplementedError

    def recover_from_interrupt(self):
        """What a program does before it runs the job again."""


class Read(Job):
    DATA = noise(3 * BLOCK_SIZE + 1000)

    @classmethod
    def files(cls):
        return {"data.bin": cls.DATA}

    def run(self):
        fs, path = fsspec.url_to_fs(f"millpond::{self.url}/data.bin", millpond=self.settings)
        edge = slice(BLOCK_SIZE - 10, BLOCK_SIZE + 10)
        assert fs.cat_file(path, edge.start, edge.stop) == self.DATA[edge], "wrong bytes"
        with fs.open(path) as file:
            assert file.read(100) + file.read() == self.DATA, "wrong bytes"


class Load(Job):
    TENSORS = {  # noqa: RUF012
        "mapped": np.frombuffer(noise(5 * BLOCK_SIZE, seed=1), np.int32),
        "copied": np.arange(100, dtype=np.float32),
    }

    @classmethod
    def files(cls):
        return {"model.safetensors": save(cls.TENSORS)}

    def run(self):
        with open_checkpoint(f"{self.url}/model.safetensors", **self.settings) as checkpoint:
            found = checkpoint.load()
        assert found.keys() == self.TENSORS.keys(), "wrong tensors"
        assert all((found[name] == it).all() for name, it in self.TENSORS.items()), "wrong bytes"


class Epoch(Job):
    SHARDS, SHARD_SAMPLES, SAMPLE_BYTES = 2, 3, 12 * KIB

    def __init__(self, url, settings):
        super().__init__(url, settings)
        self.loader, self.samples = None, []

    @classmethod
    def files(cls):
        ids = np.arange(cls.SHARDS * cls.SHARD_SAMPLES).reshape(cls.SHARDS, -1).tolist()
        return {f"{n}.tar": shard_bytes("tar", it, cls.SAMPLE_BYTES) for n, it in enumerate(ids)}

    def run(self):
        if self.loader is None:
            dataset = open_dataset(f"{self.url}/{{0..{self.SHARDS - 1}}}.tar", **self.settings)
            self.loader = dataset.loader(2, shuffle_bytes=1, collate=list)
        count = self.SHARDS * self.SHARD_SAMPLES
        if len(self.samples) < count:
            for batch in self.loader:
                self.samples += batch
        ids = sorted(int(sample["id"]) for sample in self.samples)
        assert ids == list(range(count)), f"lost or repeated samples: {ids}"
        for sample in self.samples:
            assert sample["pad"] == padding(int(sample["id"]), self.SAMPLE_BYTES), "wrong bytes"

    def recover_from_interrupt(self):
        """As a training loop that saves its place on Ctrl-C, and is resumed."""
        if self.loader is not None:
            self.loader.load_state_dict(self.loader.state_dict())


class LongEpoch(Epoch):
    """Over more shards, and fetching little ahead, so that faults also strike between batches."""

    SHARDS, SAMPLE_BYTES = 8, 24 * KIB

    def run(self):
        datasets = "millpond.tensor_io.datasets"
        try:
            with (
                patch(f"{datasets}._shards._prefetch.MAX_PREFETCH_BYTES", 1),
                patch.multiple(
                    f"{datasets}._order._windows", MIN_WINDOW_BYTES=1, MIN_WINDOW_CHUNKS=1
                ),
            ):
                super().run()
        except PermissionError:
            print(f"refused after {len(self.samples)} samples")
            raise


JOBS = {"read": Read, "load": Load, "epoch": Epoch, "long-epoch": LongEpoch}
