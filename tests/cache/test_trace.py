"""Recording reads, and reading the record back."""

import contextlib
import gc
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from millpond.cache import BlockCache, CacheConfig
from millpond.cache._tuning import _recorder
from millpond.cache._tuning import _trace_format as form
from millpond.cache._tuning.analysis import _events, link_in, read_trace, report_on_trace
from millpond.fs._access import open_store
from tests.support.caches import KIB, MIB, cached, finish, noise, start_reader, wait_until
from tests.support.traces import write_trace


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "reads.trace"


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").write_bytes(noise(MIB))
    return tmp_path / "data"


@pytest.fixture
def bursts(monkeypatch):
    """However slow the machine, reads count as quick."""
    monkeypatch.setattr(_recorder, "_BURST_INTERVAL_SECONDS", 1)
    monkeypatch.setattr(_recorder, "_EVENTS_SAVED_AT_ONCE", 1)


def reads_in(trace):
    events = read_trace(trace).events
    is_read = events.kind <= form.MAP
    return list(zip(events.start[is_read].tolist(), events.length[is_read].tolist(), strict=True))


def test_every_way_of_reading_is_recorded_in_order(data, trace):
    fs, path = cached(data, trace=trace, block_size=128 * KIB)
    fs.cat_file(path, 5, 10)
    with fs.open(path) as file:
        file.seek(1000)
        file.read(100)
        file.seek(0)
        file.readinto(bytearray(512 * KIB))
    fs.cat_file(path, MIB - 1, 2 * MIB)
    assert reads_in(trace) == [(5, 5), (1000, 100), (0, 512 * KIB), (MIB - 1, 1)]
    found = read_trace(trace)
    assert (found.settings["block_size"], found.damaged) == (128 * KIB, 0)
    assert [it.size for it in found.objects] == [MIB]
    assert found.fetches.size.sum() == fs.stats().bytes_fetched


def test_a_mapping_is_recorded_until_it_is_released(data, trace):
    store, path = open_store(f"millpond::{data}", trace=trace)
    blob = store.open(path)
    blob.prefetch(0, MIB)
    view = blob.map(0, MIB)
    blob.read(0, 1)
    del view
    gc.collect()
    kinds = read_trace(trace).events.kind.tolist()
    assert kinds == [form.PREFETCH, form.MAP, form.READ, form.RELEASE]


def test_quick_reads_lose_nothing_and_take_under_half_the_room(data, trace, bursts):
    fs, path = cached(data, trace=trace)
    starts = random.Random(0).sample(range(MIB - 8), 20_000)
    with fs.open(path) as file:
        for start in starts:
            file._run_start = file._position = start  # as after a seek of any distance
            file._read_range(start, 8)
    assert sorted(reads_in(trace)) == sorted((start, 8) for start in starts)
    assert trace.stat().st_size < 16 * len(starts)


def test_quick_reads_in_order_keep_the_start_of_their_run(tmp_path, trace, bursts):
    with open(tmp_path / "long", "wb") as file:
        file.truncate(16 * MIB)
    fs, path = cached(tmp_path / "long", trace=trace, disk_bytes=0)
    with fs.open(path) as file:
        file.seek(MIB)
        while file.read(64 * KIB):
            pass
    events = read_trace(trace).events
    assert sorted(events.start) == list(range(MIB, 16 * MIB, 64 * KIB))
    assert set(events.run_start) == {MIB}


def test_threads_lose_no_read(data, trace):
    fs, path = cached(data, trace=trace)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda at: fs.cat_file(path, at, at + 1), range(2000)))
    assert sorted(reads_in(trace)) == [(at, 1) for at in range(2000)]


def test_forked_spawned_and_killed_processes_all_reach_one_trace(data, trace, monkeypatch):
    monkeypatch.setenv("MILLPOND_TRACE", str(trace))
    script = """
        import signal
        file = fs.open(path)
        def read(count):
            for at in range(1000):
                file.seek(at * 7919 % 1000 * 1000 if at % 2 else 1_040_000)
                file._buffer = b""
                file.read(count)
        read(1)
        for count in (2, 3):
            if not os.fork():
                read(count)
                os._exit(0) if count == 2 else os.kill(os.getpid(), signal.SIGKILL)
        read(1)
        os.wait(), os.wait()
    """
    for process in [start_reader(data, script), start_reader(data, "fs.cat_file(path, 0, 4)")]:
        finish(process)
    found = read_trace(trace)
    assert (found.processes, found.damaged) == (4, 0)
    assert sorted(np.bincount(found.events.process)) == [1, 1000, 1000, 2000]


BUSY_READER = """
    import select
    file, data, reads = fs.open(path), open(path, "rb").read(), 0
    while reads % 500 or not select.select([sys.stdin], [], [], 0)[0]:
        file.seek(at := random.randrange(len(data)))
        assert file.read(8) == data[at : at + 8] == fs.cat_file(path, at, at + 8)
        if (reads := reads + 1) == 2000:
            print(flush=True)
    file = fs.open(path)  # the other may have a buffer by now, and reads from that are not traced
    for at in range(500_000, 0, -1000):
        file.seek(at)
        file.read(9)
    fs.cat_file(path, 0, 9)
"""


@pytest.fixture(params=[0, 1], ids=["one by one", "in bursts"])
def busy_reader(request):
    """Left alone, the machine's speed would choose how the reads are recorded."""
    return f"""
    from millpond.cache._tuning import _recorder
    _recorder._BURST_INTERVAL_SECONDS = {request.param}{BUSY_READER}"""


def test_a_busy_reader_saves_as_it_goes_and_at_exit(data, trace, busy_reader):
    process = start_reader(data, busy_reader, trace=str(trace))
    process.stdout.readline()
    wait_until(lambda: len(reads_in(trace)) > 3000)
    finish(process)
    last_starts = [start for start, count in reads_in(trace) if count == 9]
    assert sorted(last_starts) == list(range(0, 500_001, 1000))


def test_emptying_a_trace_under_a_busy_reader_costs_only_the_trace(data, trace, busy_reader):
    process = start_reader(data, busy_reader, trace=str(trace))
    process.stdout.readline()
    trace.write_bytes(b"")
    finish(process)
    fs, path = cached(data, trace=trace)
    fs.cat_file(path, 7, 9)
    assert reads_in(trace) == [(7, 2)]


def test_credentials_never_reach_the_trace(origin, trace):
    origin.put("a", b"data")
    url = origin.http("a").replace("://", "://user:SECRET@") + "?sig=SECRET&token=SECRET"
    headers = {"headers": {"X-Key": "SECRET"}}
    store, path = open_store(url, trace=trace, storage_options=headers)
    assert store.open(path).read(0, 4) == b"data"
    BlockCache(lambda *_: b"data", CacheConfig.load(trace=trace)).read(url, 0, 4)
    assert read_trace(trace).objects[0].url == origin.http("a")
    assert b"SECRET" not in trace.read_bytes()
    assert trace.stat().st_mode & 0o077 == 0


def test_a_cache_without_fsspec_is_traced_too(trace):
    config = CacheConfig.load(trace=trace, block_size=64)
    cache = BlockCache(lambda _, offset, count: bytes(200)[offset : offset + count], config)
    cache.read("a", 150, 100), cache.read("a", 0, 10)
    assert reads_in(trace) == [(150, 50), (0, 10)]
    assert [it.size for it in read_trace(trace).objects] == [200]


def test_a_file_that_is_no_trace_is_left_alone(data):
    with pytest.raises(ValueError, match="name a new file"):
        cached(data, trace=data)
    assert data.read_bytes() == noise(MIB)


def test_a_trace_that_can_grow_no_more_costs_one_warning(data, trace, monkeypatch, caplog, bursts):
    monkeypatch.setattr(form, "MAX_TRACE_BYTES", 4000)
    fs, path = cached(data, trace=trace)
    with fs.open(path) as file:
        for _ in range(500):
            file.seek(8)
            assert file.read(8) == noise(16)[8:]
    assert caplog.text.count("no more reads are recorded") == 1
    assert 0 < len(reads_in(trace)) < 500


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        (None, "does not exist; run your program"),
        (b"", "holds no reads"),
        (b"disk_bytes = 1", "not a millpond trace"),
        (form.HEADER.pack(form.MAGIC, 2, 1, 24), "format 2.*upgrade millpond"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_cause(trace, content, advice):
    if content is not None:
        trace.write_bytes(content)
    with pytest.raises((ValueError, FileNotFoundError), match=rf"reads\.trace.*{advice}"):
        read_trace(trace)


def test_a_torn_tail_costs_only_its_own_reads(trace):
    whole = write_trace(trace, [MIB], 0, range(100), 1).read_bytes()
    trace.write_bytes(whole[: -form.EVENT.size * 10 - 5])
    assert reads_in(trace) == [(at, 1) for at in range(89)]
    assert read_trace(trace).damaged == 1


def test_recording_goes_on_after_a_torn_tail(data, trace):
    trace.write_bytes(write_trace(trace, [MIB], 0, [1, 2], 1).read_bytes()[:-5])
    fs, path = cached(data, trace=trace)
    fs.cat_file(path, 7, 9)
    assert reads_in(trace) == [(1, 1), (7, 2)]


def test_traces_can_be_joined_end_to_end(trace, tmp_path):
    parts = [write_trace(tmp_path / url, [MIB], 0, [5], 1, urls=[url]) for url in "ab"]
    trace.write_bytes(b"".join(part.read_bytes() for part in parts))
    found = read_trace(trace)
    assert [found.objects[it].url for it in found.events.subject] == ["a", "b"]


def test_the_rest_of_an_overlong_trace_is_left_unread_and_said_to_be(trace, monkeypatch):
    monkeypatch.setattr(_events, "MAX_EVENTS", 100)
    found = read_trace(write_trace(trace, [MIB], 0, range(4000), 1, processes=4))
    assert len(found.events.kind) == 1000
    assert "only its first 25%" in report_on_trace(found, CacheConfig(), link_in(found)).notes[-1]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A trace with every kind of segment and event."""
    folder = tmp_path_factory.mktemp("recorded")
    (folder / "data").write_bytes(noise(256 * KIB))
    options = {"trace": folder / "trace", "cache_dir": folder / "cache", "block_size": 64 * KIB}
    store, path = open_store(f"millpond::{folder}/data", **options)
    store.declare_loop([blob := store.open(path)], window_bytes=64 * KIB)
    blob.prefetch(0, blob.size), blob.map(0, blob.size)
    with pytest.MonkeyPatch.context() as patch, store.fs.open(path) as file:
        patch.setattr(_recorder, "_BURST_INTERVAL_SECONDS", 1)
        store.fs._catalog.recorder.is_gathering = True
        for _ in range(80):
            file.seek(0), file.read(8)
    _recorder.save_traces()
    return (folder / "trace").read_bytes()


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(st.integers(0, 99), st.integers(0, 700), st.binary(max_size=8), st.booleans()),
        min_size=1,
        max_size=4,
    )
)
def test_a_damaged_trace_gives_a_report_or_a_clear_error(recorded, tmp_path, edits):
    damaged, marks = bytearray(recorded), recorded.split(form.MAGIC)[1:]
    starts = np.cumsum([0, *(len(form.MAGIC) + len(it) for it in marks)])[:-1]
    for segment, within, patch, cuts in edits:
        at = starts[segment % len(starts)] + within % len(marks[segment % len(starts)])
        damaged[at : at + len(patch) + 3 * cuts] = patch
    (path := tmp_path / "damaged").write_bytes(damaged)
    found = None
    with contextlib.suppress(ValueError):
        found = read_trace(path)
    if found:
        report = report_on_trace(found, CacheConfig(**found.settings), link_in(found))
        assert all(0 <= it.hit_rate <= 1 and it.wait_seconds >= 0 for it in report.by_disk_size)
    else:
        with pytest.raises(ValueError, match="damaged"):
            read_trace(path)
