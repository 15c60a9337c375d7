"""Small files that are opened in a listing's order are fetched ahead, and others are not."""

from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

from millpond.fs import ObjectChangedError
from tests.support.reading import noise

FILES = {f"bucket/set/part={number:03}/data": noise(1000, number) for number in range(100)}
PATHS = list(FILES)


@pytest.fixture
def fs(origin):
    for path, data in FILES.items():
        origin.put(path.removeprefix("bucket/"), data)
    fs = fsspec.filesystem("millpond+s3")
    assert fs.find("bucket/set") == PATHS
    origin.reset()
    return fs


def read(path):
    with fsspec.open(f"millpond+s3://{path}") as file:
        return file.read()


@pytest.mark.parametrize("threads", [1, 8])
def test_each_file_is_fetched_once(fs, origin, threads):
    with ThreadPoolExecutor(threads) as pool:
        assert list(pool.map(read, PATHS)) == list(FILES.values())
    assert origin.requests() == len(FILES)


def test_no_more_is_fetched_ahead_than_was_read(fs, origin):
    for path in PATHS[:20]:
        assert read(path) == FILES[path]
    fs.cat_file(PATHS[-1])  # which takes its turn after them
    assert 21 + 8 <= origin.requests() <= 21 + 20


@pytest.mark.parametrize("chosen", [PATHS[::2], PATHS[:7], PATHS[::-3]])
def test_a_reader_of_some_files_fetches_only_those(fs, origin, chosen):
    for path in chosen:
        assert read(path) == FILES[path]
    assert origin.requests() == len(chosen)


def test_a_file_replaced_or_removed_since_the_listing_gives_no_wrong_bytes(fs, origin):
    new = origin.put("set/part=030/data", b"new")
    (origin.bucket / "set/part=031/data").unlink()
    for path in PATHS[:30]:
        read(path)
    try:
        assert read(PATHS[30]) == new
    except ObjectChangedError:  # it was opened at the listing's version
        assert read(PATHS[30]) == new
    with pytest.raises((FileNotFoundError, ObjectChangedError)):
        read(PATHS[31])
    assert read(PATHS[32]) == FILES[PATHS[32]]
