"""Random histories of reads, overwrites, clock moves, evictions and restarts, against a model."""

import shutil
import tempfile
import time
from pathlib import Path
from unittest import mock

from fsspec import AbstractFileSystem
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from millpond.cache import CacheConfig
from millpond.cache._blocks import TieredCache
from millpond.cache._disk import Maintenance
from millpond.fs import CachedFileSystem, ObjectChangedError
from tests.support.caches import allocated_bytes, block_files, flip_byte, noise

LIMIT, CAP, BLOCK = 1000, 110_000, 3000
names = st.sampled_from(["a", "b"])
offsets = st.integers(0, 5 * BLOCK)


class Shelf(AbstractFileSystem):
    protocol, cachable = "shelf", False

    def __init__(self):
        super().__init__()
        self.objects = {}

    def info(self, path, **_):
        if not (data := self.objects.get(path)):
            raise FileNotFoundError(path)
        return {"name": path, "type": "file", "size": len(data), "etag": str(hash(data))}

    def cat_file(self, path, start=None, end=None, **_):
        self.info(path)
        return self.objects[path][start:end]


class CacheMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.shelf = Path(tempfile.mkdtemp()), Shelf()
        self.skew, real_time = 0, time.time
        self.clock = mock.patch("time.time", lambda: real_time() + self.skew)
        self.clock.start()
        # For each name: [contents or None, the skew at which they were replaced or None].
        self.history = {name: [[None, None]] for name in "ab"}
        self.held = None
        self.restart(memory=2 * BLOCK)
        for name in "ab":
            self.overwrite(name, 4 * BLOCK + 1)

    def teardown(self):
        self.clock.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def allowed(self, name):
        """Whatever the store held at some moment within the staleness limit."""
        versions = self.history[name]
        return [data for data, ended in versions if ended is None or self.skew - ended <= LIMIT]

    @rule(memory=st.sampled_from([0, 2 * BLOCK]))
    def restart(self, memory):
        TieredCache._shared.clear()
        self.config = CacheConfig(
            cache_dir=self.folder,
            block_size=BLOCK,
            memory_bytes=memory,
            disk_bytes=CAP,
            max_staleness=LIMIT,
        )
        self.fs = CachedFileSystem(self.shelf, config=self.config)

    @rule(name=names, size=st.sampled_from([0, 10, BLOCK, 4 * BLOCK + 1]))
    def overwrite(self, name, size):
        versions = self.history[name]
        data = noise(size, seed=f"{name}{len(versions)}") or None  # nothing removes the object
        versions[-1][1], self.shelf.objects[name] = self.skew, data
        versions.append([data, None])

    @rule(seconds=st.sampled_from([300, 600, 1200]))
    def wait(self, seconds):
        self.skew += seconds

    @rule(name=names)
    def invalidate(self, name):
        self.fs.invalidate_cache(name)
        self.history[name] = self.history[name][-1:]

    @rule(name=names, start=offsets, stop=offsets)
    def read(self, name, start, stop):
        try:
            found = self.fs.cat_file(name, start, stop)
        except FileNotFoundError:
            found = None
        assert found in [data and data[start:stop] for data in self.allowed(name)]

    @rule(name=names)
    def ask_size(self, name):
        found = self.fs.size(name) if self.fs.exists(name) else None
        assert found in [data and len(data) for data in self.allowed(name)]

    @rule(name=names)
    def hold(self, name):
        if self.fs.exists(name):
            self.held = name, self.fs.open(name), [data for data in self.allowed(name) if data]

    @precondition(lambda self: self.held)
    @rule(start=offsets, count=offsets)
    def read_held(self, start, count):
        name, file, candidates = self.held
        file.seek(start)
        try:
            found = file.read(count)
        except ObjectChangedError:
            candidates[:] = [data for data in candidates if data != self.shelf.objects[name]]
        else:
            candidates[:] = [data for data in candidates if data[start : start + count] == found]
        assert candidates, "no single version explains everything that this file has given"

    @rule(size=st.sampled_from([0, 60_000]))
    def evict(self, size):
        Maintenance(self.config).prune(max_bytes=size, unused_for=float("inf"))

    @rule(choice=st.integers(0, 99), at=st.integers(0, 40))
    def damage(self, choice, at):
        if files := block_files(self.folder):
            flip_byte(files[choice % len(files)], at)

    @rule()
    def wipe(self):
        shutil.rmtree(self.folder, ignore_errors=True)

    @invariant()
    def stays_under_the_cap(self):
        assert allocated_bytes(self.folder) <= CAP


TestCacheMachine = CacheMachine.TestCase
TestCacheMachine.settings = settings(max_examples=60, stateful_step_count=40)
