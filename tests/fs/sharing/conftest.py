import json

import pytest

from tests.support.caches import statuses
from tests.support.commands import run_command
from tests.support.reading import cached, noise


class Model:
    """A folder in the store, of a config and some shards, which can be replaced."""

    def __init__(self, origin, name, shards=4, size=300_000):
        self._origin, self.name, self.url = origin, name, origin.s3(name)
        self.files = {}
        self.put("config.json", b'{"version": 1}')
        for number in range(shards):
            self.put(f"weights/{number}.bin", noise(size, f"{name}{number}"))

    @property
    def size(self):
        return sum(map(len, self.files.values()))

    def put(self, name, data):
        self.files = self.files | {name: self._origin.put(f"{self.name}/{name}", data)}

    def update(self):
        """Changes two files and adds one. Gives the files as they were."""
        before = self.files
        self.put("config.json", b'{"version": 2}')
        self.put("weights/0.bin", before["weights/0.bin"][::-1])
        self.put("added.txt", b"new")
        return before


@pytest.fixture
def make_model(origin):
    return lambda name, **shape: Model(origin, name, **shape)


@pytest.fixture
def model(make_model):
    return make_model("llama-7b")


@pytest.fixture
def command():
    """Runs in this process, and gives the JSON that is printed."""
    return lambda *arguments: json.loads(run_command(*arguments, "--json"))


@pytest.fixture
def on_disk(cache_dir):
    """What `du` would say of the cache folder, counting a file with several names once."""

    def measure():
        return sum({it.st_ino: it.st_blocks * 512 for it in statuses(cache_dir).values()}.values())

    return measure


@pytest.fixture
def flood(origin):
    """Reads 6 MB of something else through the cache."""
    origin.put("flood", noise(6 * 10**6))
    return lambda: cached("s3", block_size="256KiB", memory_bytes=0).cat("bucket/flood")
