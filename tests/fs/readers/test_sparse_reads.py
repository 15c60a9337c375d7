"""Scattered reads move little more than they ask for, with the default block size."""

import gzip
import json
import random
import zipfile
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow.fs import S3FileSystem

from millpond.cache import CacheConfig, OfflineError
from millpond.cache._blocks import PagePlanner
from millpond.cache._tuning.analysis import read_trace
from millpond.cache._tuning.analysis._link import ASSUMED
from millpond.cache._tuning.analysis._outcomes import Predictor
from millpond.fs import ObjectChangedError
from tests.support.reading import noise

KIB, MIB = 2**10, 2**20
BLOCK = CacheConfig().block_size
DATA = noise(6 * BLOCK + 12345)
PATH = "bucket/data"


def s3(**settings):
    """With no memory tier, so that what is read again comes from the folder."""
    return fsspec.filesystem("millpond+s3", **{"memory_bytes": 0} | settings)


@pytest.fixture
def store(origin):
    origin.put("data", DATA)
    return origin


def moved(origin):
    counts = origin.reset()
    return counts["gets"], counts["bytes"]


@pytest.mark.parametrize("group_rows", [5000, 20_000, 60_000])
def test_one_column_of_31_moves_at_most_twice_what_pyarrows_own_client_does(origin, group_rows):
    dice = np.random.default_rng(0)
    table = pyarrow.table({f"c{number}": dice.random(60_000) for number in range(31)})
    pyarrow.parquet.write_table(
        table, origin.bucket / "t", row_group_size=group_rows, use_dictionary=False
    )

    def read(filesystem):
        found = pyarrow.parquet.read_table("bucket/t", columns=["c9"], filesystem=filesystem)
        assert found.equals(table.select(["c9"]))
        return moved(origin)

    its_gets, its_bytes = read(S3FileSystem(endpoint_override=origin.endpoint, region="us-east-1"))
    gets, size = read(s3())
    assert gets <= its_gets and size <= 2 * its_bytes
    assert read(s3(offline=True)) == (0, 0)


def test_one_array_of_an_hdf5_file(origin):
    h5py = pytest.importorskip("h5py")
    arrays = np.random.default_rng(0).random((60, 40_000))
    with h5py.File(origin.bucket / "a.h5", "w") as file:
        for number, array in enumerate(arrays):
            file.create_dataset(f"group{number % 6}/{number}", data=array, chunks=(10_000,))
    for fs in (s3(), s3(offline=True)):
        with fs.open("bucket/a.h5") as opened, h5py.File(opened) as file:
            np.testing.assert_equal(file["group1/37"][:], arrays[37])
    assert moved(origin)[1] < 3 * arrays[37].nbytes


@pytest.mark.parametrize("number", [0, 41])
def test_one_member_of_a_zip_file(origin, number):
    members = [DATA[at : at + 300_000] for at in range(0, 18_000_000, 300_000)]
    with zipfile.ZipFile(origin.bucket / "a.zip", "w") as archive:
        for name, member in enumerate(members):
            archive.writestr(str(name), member)
    for fs in (s3(), s3(offline=True)):
        with fs.open("bucket/a.zip") as opened, zipfile.ZipFile(opened) as archive:
            assert archive.read(str(number)) == members[number]
    assert moved(origin)[1] < 2 * len(members[number])


@pytest.mark.parametrize("length", [1, 40 * KIB, 400 * KIB, 2 * MIB])
@pytest.mark.parametrize("start", [BLOCK + 70_001, 2 * BLOCK - 20_001], ids=["inside", "across"])
def test_a_run_of_pages_is_one_request(store, start, length):
    assert s3().cat_file(PATH, start, start + length) == DATA[start : start + length]
    gets, size = moved(store)
    assert gets == 1 and size <= max(1.67 * length, length + 32 * KIB)


def test_ranges_that_are_asked_for_together_are_fetched_once_each(store):
    starts = list(range(MIB, len(DATA), 3 * MIB))
    stops = [start + 100_000 for start in starts]
    found = s3().cat_ranges([PATH] * len(starts), starts, stops)
    assert found == [DATA[start:stop] for start, stop in zip(starts, stops, strict=True)]
    gets, size = moved(store)
    assert gets == len(starts) and size < 1.5 * sum(map(len, found))


def test_pages_serve_any_read_that_they_cover_and_offline_no_other(store):
    s3().cat_file(PATH, MIB, 2 * MIB)
    s3().cat_file(PATH, 2 * MIB, 2 * MIB + 50_000)
    s3().cat_file(PATH, 2 * MIB + 50_000, 2 * MIB + 60_000)
    offline = s3(offline=True)
    assert offline.cat_file(PATH, MIB + 5, 2 * MIB + 99) == DATA[MIB + 5 : 2 * MIB + 99]
    with offline.open(PATH) as file:
        file.seek(MIB)
        assert b"".join(file.read(1000) for _ in range(1100)) == DATA[MIB : MIB + 1_100_000]
    with pytest.raises(OfflineError):
        offline.cat_file(PATH, MIB - 1, MIB + 1)


def test_whole_blocks_serve_scattered_reads(store):
    s3().prefetch(PATH)
    store.reset()
    assert s3().cat_file(PATH, BLOCK - 9, BLOCK + 9) == DATA[BLOCK - 9 : BLOCK + 9]
    assert store.requests() == 0


@pytest.mark.parametrize("step", [100, 64 * KIB, MIB])
def test_a_reader_from_the_start_fetches_whole_blocks_only(store, step, cache_dir):
    with s3().open(PATH) as file:
        assert b"".join(iter(lambda: file.read(step), b"")) == DATA
    assert moved(store)[1] == len(DATA)
    assert len(list(cache_dir.rglob("b-*"))) == 7


def test_gzip_which_first_reads_two_bytes_is_such_a_reader(origin):
    packed = origin.put("a.gz", gzip.compress(DATA[: 3 * MIB], 0))
    assert gzip.GzipFile(fileobj=s3().open("bucket/a.gz")).read() == DATA[: 3 * MIB]
    assert moved(origin) == (1, len(packed))


@pytest.mark.parametrize("step", [4 * KIB, 256 * KIB])
def test_ranges_in_order_from_the_middle_soon_fetch_whole_blocks(store, step):
    fs, starts = s3(), range(BLOCK + 5, 3 * BLOCK - step, step)
    found = b"".join(fs.cat_file(PATH, start, start + step) for start in starts)
    assert found == DATA[starts[0] : starts[-1] + step]
    gets, size = moved(store)
    assert gets <= 2 + 3 and size <= 2.2 * BLOCK


def test_random_reads_all_over_soon_fetch_whole_blocks(store):
    dice = random.Random(0)
    with s3().open(PATH) as file:
        for start in (dice.randrange(len(DATA)) for _ in range(2000)):
            file.seek(start)
            assert file.read(4096) == DATA[start : start + 4096]
    gets, size = moved(store)
    assert gets < 40 and size < 1.05 * len(DATA)


def test_a_scan_with_short_strides_probes_ever_fewer_blocks(store):
    fs = s3()
    for start in range(1, len(DATA), 100_000):
        assert fs.cat_file(PATH, start, start + 512) == DATA[start : start + 512]
    assert moved(store)[0] <= 7 + 3 * 6


def test_threads_that_want_the_same_pages_fetch_them_once(store):
    store.set(latency_ms=50)
    fs = s3()
    with ThreadPoolExecutor(8) as pool:
        found = set(pool.map(lambda _: fs.cat_file(PATH, BLOCK, BLOCK + 200_000), range(8)))
    assert found == {DATA[BLOCK : BLOCK + 200_000]} and moved(store)[1] == 4 * 64 * KIB


def test_threads_that_miss_the_same_range_at_once_are_not_taken_for_a_dense_reader():
    planner = PagePlanner(len(DATA), BLOCK)
    plans = [planner.plan(BLOCK, BLOCK + 200_000, lambda *_: False) for _ in range(16)]
    assert {stretch.unit for plan in plans for stretch in plan} == {64 * KIB}


def test_an_open_file_never_blends_pages_of_two_versions(store):
    with s3().open(PATH) as file:
        file.seek(BLOCK)
        assert file.read(100) == DATA[BLOCK : BLOCK + 100]
        store.put("data", DATA[::-1])
        file.seek(BLOCK + 8)
        with pytest.raises(ObjectChangedError):
            file.read(100_000)
    assert s3().cat_file(PATH, BLOCK, BLOCK + 100) == DATA[::-1][BLOCK : BLOCK + 100]


def test_a_damaged_page_is_fetched_again(store, cache_dir):
    s3().cat_file(PATH, BLOCK, BLOCK + 100)
    (page,) = cache_dir.rglob("b-*")
    page.write_bytes(b"?" + page.read_bytes()[1:])
    assert s3().cat_file(PATH, BLOCK, BLOCK + 100) == DATA[BLOCK : BLOCK + 100]


def test_a_store_that_ignores_ranges_is_kept_in_whole_blocks(store, cache_dir):
    store.set(ignore_range=1)
    assert s3().cat_file(PATH, BLOCK + 5, BLOCK + 99) == DATA[BLOCK + 5 : BLOCK + 99]
    assert s3().cat_ranges([PATH], [3 * BLOCK], [3 * BLOCK + 9]) == [DATA[3 * BLOCK :][:9]]
    assert 4 <= len(list(cache_dir.rglob("b-*"))) <= 7


def test_the_commands_take_pages_for_part_of_their_object(store, millpond):
    s3().cat_file(PATH, 0, MIB)
    s3().cat_file(PATH, 3 * BLOCK, 3 * BLOCK + 200_000)
    listed = millpond("cache", "ls", "--json").stdout
    assert listed.count("s3://bucket/data") == 1
    assert json.loads(millpond("cache", "stats", "--json").stdout)["objects"] == 1
    assert millpond("cache", "clear", "s3://bucket/data").returncode == 0
    with pytest.raises(OfflineError):
        s3(offline=True).cat_file(PATH, 3 * BLOCK, 3 * BLOCK + 9)


def columns(fs):
    with fs.open(PATH) as file:
        for start in [*range(MIB, len(DATA), 3 * MIB)] * 2:
            file.seek(start - 5000)
            file.read(150_000)


def at_random(fs):
    dice = random.Random(0)
    for start in (dice.randrange(len(DATA)) for _ in range(200)):
        fs.cat_file(PATH, start, start + 4096)


def together(fs):
    starts = list(range(MIB, len(DATA), 3 * MIB))
    fs.cat_ranges([PATH] * len(starts), starts, [start + 100_000 for start in starts])


@pytest.mark.parametrize("workload", [columns, at_random, together])
def test_tune_predicts_pages_from_a_trace_made_without_them(store, workload, tmp_path):
    workload(s3(trace=tmp_path / "trace", block_size=256 * KIB, cache_dir=tmp_path / "other"))
    store.reset()
    workload(fs := s3())
    config, real = CacheConfig(memory_bytes=0), fs.stats()
    predictor = Predictor(read_trace(tmp_path / "trace"), config, ASSUMED, exact=True)
    predicted = predictor.outcome(BLOCK, 2**30)
    assert (predicted.requests, predicted.bytes_fetched) == moved(store)
    assert predicted.hit_rate == pytest.approx(real.hits / (real.hits + real.misses), abs=0.03)
    assert predicted.optimal_bytes_fetched <= predicted.bytes_fetched


@pytest.fixture(scope="module")
def local_file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("sparse") / "data").write_bytes(DATA[: 7 * MIB + 77])
    return str(path)


@settings(max_examples=40)
@given(
    block_size=st.sampled_from([2 * MIB, MIB + 12345]),
    disk_bytes=st.sampled_from([0, 3 * MIB, 2**30]),
    reads=st.lists(
        st.tuples(
            st.sampled_from(["read", "readinto", "cat_file", "cat_ranges"]),
            st.none() | st.integers(0, 450).map(lambda it: it * 16_383),
            st.sampled_from([1, 5000, 16 * KIB, 70_000, 300_000, 1_500_000, 5 * MIB]),
        ),
        max_size=15,
    ),
)
def test_any_mix_of_reads_gives_the_objects_bytes(
    local_file, new_folder, block_size, disk_bytes, reads
):
    options = {"block_size": block_size, "disk_bytes": disk_bytes, "memory_bytes": 3 * MIB}
    folder, data = new_folder("cache"), DATA[: 7 * MIB + 77]
    fs = fsspec.filesystem("millpond", target_protocol="file", cache_dir=folder, **options)
    with fs.open(local_file) as file:
        for way, start, length in reads:
            start = file.tell() if start is None else file.seek(start)
            if way == "read":
                found = file.read(length)
            elif way == "readinto":
                buffer = bytearray(length)
                found = buffer[: file.readinto(buffer)]
            elif way == "cat_file":
                found = fs.cat_file(local_file, start, start + length)
            else:
                (found,) = fs.cat_ranges([local_file], [start], [start + length])
            is_right = found == data[start : start + length]  # too long to print
            assert is_right
