import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import fsspec
import pytest

from millpond.cli import main
from millpond.fs import local_path
from millpond.fs._access import open_store
from tests.support.reading import contents, noise

FILES = {"a.bin": noise(10**5), "b.bin": noise(10**5, 1), "notes.txt": b"text", "sub/c.bin": b"c"}
DIGEST = hashlib.sha256(FILES["a.bin"]).hexdigest()


@pytest.fixture(autouse=True)
def files(origin):
    for name, data in FILES.items():
        origin.put(f"d/{name}", data)


@pytest.fixture
def fetch(monkeypatch, capsys):
    """Runs the command in this process, and gives what it printed or else its failure."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["millpond", "fetch", *arguments])
        with pytest.raises(SystemExit) as caught:
            main()
        printed = capsys.readouterr()
        return (printed.err if caught.value.code else printed.out).strip()

    return run


def test_a_second_fetch_downloads_nothing(origin, millpond):
    reports = [json.loads(millpond("fetch", origin.s3("d"), "--json").stdout) for _ in range(2)]
    assert [file["url"] for file in reports[0]["files"]] == [origin.s3(f"d/{it}") for it in FILES]
    assert [report["bytes_fetched"] for report in reports] == [200_005, 0]
    assert reports[1]["bytes"] == origin.stats()["bytes"] == 200_005


@pytest.mark.parametrize(
    ("patterns", "count"),
    [(["*.bin"], 2), (["**/*.bin"], 3), (["[ab].bin", "a.bin"], 2), (["s*/*", "notes.txt"], 2)],
)
def test_globs(origin, fetch, patterns, count):
    assert fetch(*(origin.s3(f"d/{it}") for it in patterns)).startswith(f"{count} files cached")


@pytest.mark.parametrize("fetched", ["d", "d/", "d/**", ""])
def test_what_was_fetched_is_read_offline(origin, fetch, monkeypatch, fetched):
    fetch(origin.s3(fetched))
    monkeypatch.setenv("MILLPOND_OFFLINE", "true")
    monkeypatch.setenv("MILLPOND_MAX_STALENESS", "0")
    origin.reset()
    with fsspec.open_files(f"millpond::{origin.s3('d/*.bin')}") as files:
        assert [file.read() for file in files] == [FILES["a.bin"], FILES["b.bin"]]
    assert contents(local_path(origin.s3("d"))) == FILES
    assert contents(local_path(origin.s3("d/sub"))) == {"c.bin": b"c"}
    store, path = open_store(origin.s3("d"))
    assert len(store.open_together(f"{path}/{name}" for name in [*FILES, "absent"])) == 4
    assert origin.requests() == 0


@pytest.mark.parametrize("typed", [DIGEST, f"SHA256:{DIGEST.upper()}", f"{DIGEST}  a.bin\r\n"])
def test_a_digest_is_taken_as_people_paste_it(origin, fetch, typed):
    assert fetch(origin.http("d/a.bin"), "--sha256", typed).startswith("1 file cached")
    assert origin.stats()["bytes"] == 10**5


@pytest.mark.parametrize("options", [[], ["--print-path"]])
def test_a_wrong_digest_fails_until_the_store_is_put_right(origin, fetch, options):
    url = origin.s3("d/b.bin")
    failure = fetch(url, "--sha256", DIGEST, *options)
    assert f"{url} has SHA-256 {hashlib.sha256(FILES['b.bin']).hexdigest()}" in failure
    origin.put("d/b.bin", FILES["a.bin"])
    assert not fetch(url, "--sha256", DIGEST, *options).startswith("millpond:")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("s3://bucket/none", "s3://bucket/none does not exist"),
        ("s3://bucket/d/*.no", "no file matches s3://bucket/d/*.no"),
        ("s4://bucket/d", "no known kind of store"),
        ("s3://bucket/d/a.bin --sha256 abc", "64 hexadecimal digits"),
        (f"s3://bucket/d --sha256 {DIGEST}", "is 4 files"),
        (f"s3://bucket/d/a.bin s3://bucket/d/b.bin --sha256 {DIGEST}", "give one each"),
        ("s3://bucket/d --lease 1h", "add --print-path"),
        ("s3://bucket/d --print-path --lease soon", "--lease is 'soon'"),
        ("s3://bucket/d --print-path --lease 0", "more than 0"),
    ],
)
def test_mistakes_are_named(fetch, arguments, message):
    assert message in fetch(*arguments.split())


def test_more_than_the_cache_holds_is_refused_before_any_download(origin, fetch, monkeypatch):
    monkeypatch.setenv("MILLPOND_DISK_BYTES", "150KB")
    for options in ([], ["--print-path"]):
        assert "disk_bytes" in fetch(origin.s3("d"), *options)
    assert origin.stats()["bytes"] == 0


def test_a_printed_path_outlives_the_command_for_its_lease(origin, millpond, monkeypatch):
    monkeypatch.setenv("MILLPOND_DISK_BYTES", "1MiB")
    short = millpond("fetch", origin.http("d/a.bin"), "--print-path", "--lease", "0.001s")
    urls = origin.s3("d/sub"), origin.s3("d/b.bin")
    folder, file = millpond("fetch", *urls, "--print-path").stdout.splitlines()
    assert os.path.exists(short.stdout.strip())
    origin.put("flood", noise(3 * 2**20))
    fsspec.filesystem("millpond+s3", block_size="64KiB").cat("bucket/flood")
    assert (contents(folder), Path(file).read_bytes()) == ({"c.bin": b"c"}, FILES["b.bin"])
    assert not os.path.exists(short.stdout.strip())


@pytest.mark.parametrize("options", [[], ["--print-path"]])
def test_ctrl_c_stops_at_once_and_keeps_finished_blocks(
    origin, fetch, monkeypatch, cache_dir, options
):
    monkeypatch.setenv("MILLPOND_BLOCK_SIZE", "512KiB")
    monkeypatch.setenv("MILLPOND_CONCURRENCY", "2")
    size = len(origin.put("big", bytes(2**26)))
    origin.set(total_mbs=2)  # half a minute for all of it
    with subprocess.Popen(
        [sys.executable, "-m", "millpond.cli", "fetch", origin.http("big"), *options],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while origin.stats()["bytes"] < 2**21 and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate(timeout=10)[1]
    assert process.returncode == 130
    origin.set(total_mbs=0)
    assert json.loads(fetch(origin.http("big"), "--json"))["bytes_fetched"] < size
