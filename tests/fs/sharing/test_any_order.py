"""Copies, pins, updates, floods and clearing, in any order."""

import tempfile
from contextlib import suppress
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from millpond.cache import CacheConfig
from millpond.cache._disk import Maintenance
from millpond.fs import local_path, release_path
from millpond.fs._jobs import pin, unpin
from tests.support.caches import statuses
from tests.support.reading import cached, contents, noise

CAP, NAMES = 800_000, ["a", "b", "sub/c"]
ACTIONS = ["copy", "copy one", "release", "pin", "unpin", "update", "flood", "clear"]


@settings(max_examples=12)
@given(
    st.lists(st.tuples(st.sampled_from(ACTIONS), st.sampled_from(NAMES)), min_size=8, max_size=16)
)
def test_what_is_held_stays_whole_within_the_cap(steps):
    with tempfile.TemporaryDirectory() as root:
        store, cache = Path(root, "store"), Path(root, "cache")
        config = CacheConfig(
            cache_dir=cache, disk_bytes=CAP, memory_bytes=0, max_staleness=0, block_size=2**16
        )
        (store / "sub").mkdir(parents=True)
        for name in NAMES:
            (store / name).write_bytes(noise(100_000, name))
        Path(root, "flood").write_bytes(bytes(CAP))
        url, held, pinned = f"millpond::{store}", [], None
        for number, (action, name) in enumerate(steps):
            try:
                if action.startswith("copy"):
                    include = name if action == "copy one" else "*"
                    expected = {k: v for k, v in contents(store).items() if include in (k, "*")}
                    held.append((local_path(url, include=include, config=config), expected))
                elif action == "pin":
                    pin(url, config=config)
                    pinned = contents(store)
            except OSError as error:
                assert "no room" in str(error)
            if action == "release" and held:
                release_path(held.pop(0)[0])
            elif action == "unpin":
                with suppress(FileNotFoundError):
                    unpin(url, config=config)
                pinned = None
            elif action == "update":
                (store / name).unlink()
                (store / name).write_bytes(noise(100_001 + number, number))
            elif action == "flood":
                cached("file", config=config, block_size=2**16).cat(f"{root}/flood")
            elif action == "clear":
                (maintenance := Maintenance(config)).remove(maintenance.rows())
            assert all(contents(path) == expected for path, expected in held)
            assert sum({it.st_ino: it.st_size for it in statuses(cache).values()}.values()) <= CAP
            if pinned:
                fs = cached("file", config=config, offline=True)
                seen = {it[len(str(store)) + 1 :]: fs.cat(it) for it in fs.find(str(store))}
                assert seen == pinned
        for path, _ in held:
            release_path(path)
