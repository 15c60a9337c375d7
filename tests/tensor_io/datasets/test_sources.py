import gzip
import http.server
import threading

import pytest

from millpond.tensor_io import open_dataset
from tests.support.shards import numbers, write_shards


@pytest.fixture(params=["local", "s3"])
def root(request, origin):
    write_shards(origin.bucket / "data", "jsonl", [1] * 12)
    for name in ("README.md", "_SUCCESS", "info.json", "._shard-000.jsonl"):
        origin.put(f"data/{name}", b"not data")
    return origin.s3("data") if request.param == "s3" else str(origin.bucket / "data")


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("", list(range(12))),
        ("/", list(range(12))),
        ("/*.jsonl", list(range(12))),
        ("/shard-00[13].jsonl", [1, 3]),
        ("/shard-{008..010}.jsonl", [8, 9, 10]),
        ("/shard-0{1,0}{1..0}.jsonl", [11, 10, 1, 0]),
        ("/shard-004.jsonl", [4]),
    ],
)
def test_a_url_may_be_a_folder_a_glob_a_brace_range_or_a_file(root, pattern, expected):
    assert numbers(open_dataset(root + pattern)) == expected


def test_a_list_keeps_its_order(root):
    data = open_dataset([f"{root}/shard-005.jsonl", f"{root}/shard-01*"])
    assert numbers(data) == [5, 10, 11]
    assert data.shards[0] == f"{root}/shard-005.jsonl"


@pytest.mark.parametrize(
    ("pattern", "culprit"),
    [("/*.tar", r"\*\.tar"), ("/shard-{010..012}.jsonl", "shard-012"), ("/absent", "absent")],
)
def test_what_is_missing_is_named(root, pattern, culprit):
    with pytest.raises(FileNotFoundError, match=culprit):
        open_dataset(root + pattern)


def test_http_takes_brace_ranges_and_keeps_its_query_out_of_sight(origin):
    write_shards(origin.bucket, "tar", [2, 2])
    data = open_dataset(origin.http("shard-{000..001}.tar?signature=secret"))
    assert numbers(data) == [0, 1, 2, 3]
    assert "secret" not in repr([data, data.shards, data.loader().state_dict()])


def test_a_plain_folder_has_a_sample_for_each_file(origin):
    for name in ("dog/1.jpg", "cat/2.jpg", "cat/1.txt", "cat/.DS_Store"):
        origin.put(f"pets/{name}", name.encode())
    names = ["cat/1.txt", "cat/2.jpg", "dog/1.jpg"]
    for url in (origin.s3("pets"), origin.bucket / "pets"):
        data = open_dataset(url)
        assert list(data) == [{"__key__": name, "data": name.encode()} for name in names]
        assert data[2]["data"] == b"dog/1.jpg"


def test_a_folder_of_mixed_kinds_needs_a_format(tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"picture")
    (tmp_path / "metadata.jsonl").write_bytes(b'{"id": 0}')
    with pytest.raises(ValueError, match=r"a\.jpg and .*metadata\.jsonl.*format"):
        open_dataset(tmp_path)
    assert len(open_dataset(tmp_path, format="files")) == 2
    assert numbers(open_dataset(tmp_path, format="JSONL")) == [0]


def test_a_name_with_brackets_is_found(tmp_path):
    (tmp_path / "data[1].jsonl").write_bytes(b'{"id": 0}')
    assert len(open_dataset(tmp_path / "data[1].jsonl")) == 1


def test_nothing_and_far_too_much_are_refused(tmp_path):
    with pytest.raises(ValueError, match="empty"):
        open_dataset([])
    with pytest.raises(FileNotFoundError, match="no data files"):
        open_dataset(tmp_path)
    with pytest.raises(ValueError, match="limit"):
        open_dataset(tmp_path / "{0..99999999999}.tar")


def test_a_gzip_shard_that_a_web_server_sends_with_content_encoding_is_read():
    class Encoded(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = gzip.compress(b'{"id": 4}\n', mtime=0)
            self.send_response(200)
            self.send_header("Content-Encoding", "gzip")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Encoded) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        samples = list(open_dataset(f"http://127.0.0.1:{server.server_port}/a.jsonl.gz"))
        server.shutdown()
    assert numbers(samples) == [4]
