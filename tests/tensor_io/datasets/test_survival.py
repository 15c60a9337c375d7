import itertools
import multiprocessing
import signal
import subprocess
import sys
import textwrap
import time

import numpy as np
import pytest

from millpond.tensor_io import open_dataset
from tests.support.caches import wait_until
from tests.support.shards import flat, number, numbers, parquet_bytes, write_shards


@pytest.fixture(scope="module")
def tars(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tars")
    write_shards(folder, "tar", [20] * 12, sample_bytes=18_000)
    return folder


def failing_at(*calls, error=OSError):
    counter = itertools.count()

    def transform(sample):
        if next(counter) in calls:
            raise error
        return sample

    return transform


def with_retries(batches, error=OSError):
    seen = []
    for _ in range(9):
        try:
            for batch in batches:
                seen.append(batch)
        except error:
            continue
        return seen
    raise AssertionError("the epoch never ended")


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("options", [{}, {"rank": 1, "world_size": 2}])
@pytest.mark.parametrize("retry", [lambda loader: loader, iter], ids=["new pass", "same iterator"])
def test_after_an_error_the_epoch_goes_on_where_it_struck(tars, retry, options, error):
    reference = open_dataset(tars).loader(8, collate=numbers, **options)
    data = open_dataset(tars, transform=failing_at(0, 50, 51, 110, error=error))
    loader = data.loader(8, collate=numbers, **options)
    assert with_retries(retry(loader), error) == list(reference)
    assert list(loader) == list(reference)


def test_setting_the_same_epoch_after_an_error_keeps_the_place(tars):
    loader = open_dataset(tars, transform=failing_at(20)).loader(8, collate=numbers)
    with pytest.raises(OSError):
        list(loader)
    loader.set_epoch(loader.epoch)
    assert list(loader) == list(open_dataset(tars).loader(8, collate=numbers))[2:]


def test_a_break_after_an_error_was_overcome_is_a_break(tars):
    loader = open_dataset(tars, transform=failing_at(10)).loader(8)
    batches = iter(loader)
    with pytest.raises(OSError):
        list(batches)
    next(batches)
    assert len(list(loader)) == 30


@pytest.mark.parametrize("format", ["tar", "jsonl.gz", "parquet"])
def test_an_epoch_is_finished_once_the_store_gives_the_shard_back(origin, format):
    write_shards(origin.bucket, format, [10] * 24, sample_bytes=18_000)
    data = open_dataset(origin.http(f"shard-{{000..023}}.{format}"))
    loader, seen = data.loader(8, shuffle=False, collate=numbers), []
    hidden = (shard := origin.bucket / f"shard-023.{format}").rename(origin.bucket / "hidden")
    with pytest.raises(OSError, match="shard-023"):
        for batch in loader:
            seen += batch
    hidden.rename(shard)
    assert seen and seen + flat(loader) == list(range(240))


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.usefixtures("failing_workers")
def test_a_data_loader_goes_on_after_an_error_too(tars, tmp_path, workers):
    from torch.utils.data import DataLoader

    reference = open_dataset(tars).batch_sampler(8)
    expected = list(reference)
    for batch in (5, 29):
        (tmp_path / str(expected[batch][3])).touch()

    def fail_once(sample):
        if (mark := tmp_path / str(number(sample))).exists():
            mark.unlink()
            raise OSError
        return sample

    data = open_dataset(tars, transform=fail_once)
    sampler = data.batch_sampler(8)
    batches = DataLoader(data, batch_sampler=sampler, num_workers=workers, collate_fn=numbers)
    assert with_retries(batches) == expected
    assert list(batches) == list(reference)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_finishes_an_iterator_that_it_inherits(tars):
    batches = iter(open_dataset(tars).loader(8, collate=numbers))
    next(batches)
    receiver, sender = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sender.send(list(batches)), daemon=True
    )
    child.start()
    assert receiver.poll(30)
    assert receiver.recv() == list(batches)
    child.join()


def test_loaders_work_or_raise_in_every_late_or_odd_place_and_exit_is_silent(origin):
    write_shards(origin.bucket, "parquet", [20] * 12, sample_bytes=18_000)
    program = f"""
        import atexit, os, signal, threading, time
        atexit.register(lambda: print("inherited at exit", 1 + len(list(begun))))
        from millpond.tensor_io import open_dataset

        data = open_dataset("{origin.http("shard-{000..011}.parquet")}")

        def epoch(where):
            print(where, len(list(data.loader(8))), flush=True)

        def signal_once(batch, sent=[]):
            if not sent:
                sent.append(signal.raise_signal(signal.SIGUSR1))

        class Last:
            def __del__(self, loader=data.loader(8), write=os.write):
                try:
                    list(loader)
                except Exception:
                    pass
                write(1, b"teardown")

        signal.signal(signal.SIGUSR1, lambda *_: epoch("handler"))
        begun, unfinished, last = iter(data.loader(8)), iter(data.loader(8, collate=signal_once)), Last()
        next(begun), next(unfinished)
        atexit.register(epoch, "atexit")
        threading.Thread(target=lambda: (threading.main_thread().join(), epoch("late"))).start()
    """  # noqa: E501
    command = [sys.executable, "-u", "-c", textwrap.dedent(program)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    lines = done.stdout.removesuffix("teardown").splitlines()
    assert lines == ["handler 30", "late 30", "atexit 30", "inherited at exit 30"]


@pytest.mark.parametrize("ending", ["pass", "del batches"])
@pytest.mark.parametrize("delay", ["slow_to_free", "stalled"])
def test_no_thread_is_inside_pyarrow_when_python_stops_its_threads(tmp_path, delay, ending):
    """It would abort the process, but only if it woke just then. So look where the threads are."""
    pytest.importorskip("pyarrow")
    ids = np.random.default_rng(0).integers(2**62, size=3_000_000)
    (tmp_path / "a.parquet").write_bytes(parquet_bytes({"id": ids}, row_group_size=len(ids)))
    program = f"""
        import atexit, threading, time
        inside, entered = [], threading.Event()
        atexit.register(lambda: print(inside))
        from millpond.cache._base import Task
        from millpond.tensor_io import open_dataset
        from millpond.tensor_io.datasets._formats._arrow._parquet import _GroupReader

        def stay(wait):
            if threading.get_ident() != threading.main_thread().ident:
                inside.append(wait)
                entered.set()
                try:
                    wait()
                finally:
                    inside.remove(wait)

        def slow_to_free():
            _GroupReader.__del__ = lambda _: stay(lambda: time.sleep(0.1))

        def stalled(read=_GroupReader.read):
            _GroupReader.read = lambda *it: it[1].step and stay(Task().result) or read(*it)

        {delay}()
        loader = open_dataset({str(tmp_path)!r}).loader(8, shuffle=False)
        batches = iter(loader)
        next(batches)
        {"entered.wait()" if delay == "stalled" else "time.sleep(0.5)"}
        {ending}
        time.sleep(0.02)
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[]\n", "")


def test_ctrl_c_does_not_wait_for_a_slow_store(origin):
    write_shards(origin.bucket, "tar", [20] * 4)
    program = f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        from millpond.tensor_io import open_dataset
        loader = open_dataset("{origin.http("shard-{000..003}.tar")}").loader(8)
        input("open\\n")
        list(loader)
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(program)], **pipes) as job:
        try:
            job.stdout.readline()
            origin.set(latency_ms=100_000)
            job.stdin.write(b"\n")
            job.stdin.flush()
            time.sleep(0.5)
            job.send_signal(signal.SIGINT)
            job.wait(20)
        finally:
            job.kill()
        assert job.stderr.read().endswith(b"KeyboardInterrupt\n")


@pytest.mark.parametrize("workers", [0, 1])
def test_short_epochs_leave_no_threads_behind(tmp_path, monkeypatch, workers):
    """Each would hold its stack and a heap, until a cap on address space ended the process."""
    monkeypatch.setattr("millpond.cache._base._workers._IDLE_SECONDS", 120)
    write_shards(tmp_path, "tar", [2])
    before = set(sys._current_frames())
    for _ in range(30):
        assert len(list(open_dataset(tmp_path).loader(1, workers=workers))) == 2
    wait_until(lambda: len(set(sys._current_frames()) - before) < 10)
