import functools
import http.server
import json
import os
import threading

import pytest

from millpond.tensor_io import DatasetChangedError, FormatError, open_dataset
from tests.support.shards import (
    FORMATS,
    flat,
    number,
    numbers,
    shard_bytes,
    with_directory,
    write_shards,
)


@pytest.mark.parametrize("format", [*FORMATS, "json", "arrow", "mds.zst"])
def test_another_host_learns_the_lengths_from_the_index_alone(origin, tmp_path, format):
    write_shards(origin.bucket, format, [50, 7], sample_bytes=100_000)
    url = origin.http(f"shard-{{000..001}}.{format}")
    original = open_dataset(url)
    original.save_index(origin.bucket / "train.index")
    origin.reset()
    data = open_dataset(url, index=origin.http("train.index"), cache_dir=tmp_path)
    assert len(data) == 57
    assert origin.stats()["bytes"] == (origin.bucket / "train.index").stat().st_size < 1000
    assert flat(data.loader(collate=numbers)) == flat(original.loader(collate=numbers))


def test_with_an_index_one_sample_costs_its_own_blocks(origin, tmp_path):
    write_shards(origin.bucket, "tar", [900], sample_bytes=10_000)
    open_dataset(origin.http("shard-000.tar")).save_index(tmp_path / "index")
    origin.reset()
    settings = {"cache_dir": tmp_path / "cache", "block_size": "64KiB"}
    data = open_dataset(origin.http("shard-000.tar"), index=tmp_path / "index", **settings)
    assert number(data[777]) == 777
    assert origin.stats()["bytes"] <= 2 * 2**16


def test_a_replaced_shard_is_indexed_anew(origin):
    for length in (3, 5):
        origin.put("a.tar", shard_bytes("tar", range(length), 8))
        assert len(open_dataset(origin.http("a.tar"), max_staleness=0)) == length


def test_random_access_works_with_nowhere_to_keep_an_index(origin):
    write_shards(origin.bucket, "tfrecord", [50], sample_bytes=100_000)
    data = open_dataset(origin.http("shard-000.tfrecord"), disk_bytes=0, memory_bytes=0)
    assert len(data) == 50
    assert numbers([data[49], data[0]]) == [49, 0]


@pytest.fixture
def indexed(tmp_path):
    write_shards(tmp_path, "tar", [2, 3, 4])
    open_dataset(tmp_path).save_index(tmp_path / "train.index")
    return tmp_path, tmp_path / "train.index"


def test_an_index_serves_any_subset_and_may_lie_among_the_shards(indexed):
    folder, index = indexed
    assert len(open_dataset(folder, index=index)) == 9
    assert numbers(open_dataset(folder / "shard-00{2,0}.tar", index=index)) == [5, 6, 7, 8, 0, 1]


def test_a_stale_index_is_an_error_naming_the_shard(indexed):
    folder, index = indexed
    (folder / "draft").write_bytes(shard_bytes("tar", range(1), 8))
    (folder / "draft").replace(folder / "shard-001.tar")
    with pytest.raises(DatasetChangedError, match=r"shard-001\.tar.*millpond index"):
        open_dataset(folder, index=index)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"<html>" * 20, "not a millpond index"),
        (lambda data: data[:-5], "cut short"),
        (lambda data: data[:16] + b"\2" + data[17:], "upgrade millpond"),
        (lambda data: data[:-40] + b"????" + data[-36:], "damaged"),
        (lambda data: data[:24] + b"????" + data[28:], "damaged"),
    ],
)
def test_a_spoiled_index_is_refused(indexed, spoil, cause):
    folder, index = indexed
    index.write_bytes(spoil(index.read_bytes()))
    with pytest.raises(FormatError, match=f"train.index.*{cause}"):
        open_dataset(folder, index=index)[0]


def test_an_index_never_overwrites_a_shard(indexed):
    folder, _ = indexed
    with pytest.raises(ValueError, match="a file of the dataset"):
        open_dataset(folder).save_index(folder / "shard-000.tar")


def test_the_command_writes_an_index_and_reports_it(origin, millpond, tmp_path):
    write_shards(origin.bucket, "tfrecord", [2, 3])
    url, index = origin.s3("*.tfrecord"), tmp_path / "new/train.index"
    done = millpond("index", url, "--output", index, "--json")
    assert json.loads(done.stdout) == {"shards": 2, "samples": 5, "damaged": 0}
    origin.reset()
    assert len(open_dataset(url, index=index, cache_dir=tmp_path / "elsewhere")) == 5
    assert origin.stats()["bytes"] == 0


def test_the_command_stops_at_a_cut_shard_unless_told_to_skip(millpond, tmp_path):
    (tmp_path / "a.tar").write_bytes(shard_bytes("tar", range(3), 8)[:5000])
    arguments = ("index", tmp_path / "a.tar", "--output", tmp_path / "index", "--json")
    done = millpond(*arguments)
    assert done.returncode and done.stderr.count("\n") == 1
    assert "a.tar has a damaged record at offset 4096" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["a.tar"]
    assert json.loads(millpond(*arguments, "--skip-damaged").stdout)["damaged"] == 1


def test_an_index_can_be_written_to_a_store(tmp_path):
    write_shards(tmp_path, "jsonl", [2, 3])
    index = f"memory://{tmp_path.name}/train.index"
    open_dataset(tmp_path).save_index(index)
    assert len(open_dataset(tmp_path, index=index)) == 5


@pytest.fixture
def twins(tmp_path):
    """Two shards that a web server gives the same name, size and version: their date."""
    for folder, text in {"a": '{"id":   0}\n      ', "b": '{"id":1}\n{"id":2}\n'}.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "part.jsonl").write_text(text)
        os.utime(tmp_path / folder / "part.jsonl", (10**9, 10**9))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/%s/part.jsonl"
        server.shutdown()


def test_an_index_keeps_apart_shards_that_differ_only_in_their_folder(twins, tmp_path):
    index = tmp_path / "index"
    open_dataset(twins % "{a,b}").save_index(index)
    for folders, expected in {
        "{a,b}": [0, 1, 2],
        "{b,a}": [1, 2, 0],
        "a": [0],
        "b": [1, 2],
    }.items():
        data = open_dataset(twins % folders, index=index)
        assert numbers(data[n] for n in range(len(data))) == expected
    open_dataset(twins % "a").save_index(index)
    with pytest.raises(DatasetChangedError, match="b/part"):
        open_dataset(twins % "b", index=index)


@pytest.mark.parametrize("saved", [False, True])
def test_a_local_file_rewritten_with_its_size_and_mtime_kept_is_counted_again(tmp_path, saved):
    (path := tmp_path / "a.jsonl").write_text('{"id":   0}\n      ')
    open_dataset(path).save_index(tmp_path / "index")
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_text('{"id":1}\n{"id":2}\n')
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    data = open_dataset(path, index=tmp_path / "index" if saved else None)
    assert numbers(data[n] for n in range(len(data))) == [1, 2]


@pytest.mark.parametrize(
    "edit",
    [
        {"summary": [1]},
        {"summary": {"counts": [2, 1], "starts": [0], "damage": {}}},
        {"summary": {"counts": [-1], "starts": [0], "damage": {}}},
        {"summary": {"counts": [3], "starts": [0], "damage": {}}},
        {"summary": {"counts": [2], "starts": [9], "damage": {}}},
        {"summary": {"counts": [2], "starts": [0], "damage": {"0": [[5, 0, "why"]]}}},
        {"summary": {"counts": [2], "starts": [0], "damage": {"x": []}}},
        {"tables": []},
        {"tables": [20, 2**70]},
    ],
    ids=range(9),
)
def test_an_index_that_parses_but_cannot_be_true_is_refused(indexed, edit):
    folder, index = indexed
    index.write_bytes(with_directory(index.read_bytes(), lambda it: [it[0] | edit, *it[1:]]))
    with pytest.raises(FormatError, match=r"train\.index is damaged"):
        open_dataset(folder, index=index)[0]
