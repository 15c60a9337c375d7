#!/usr/bin/env python3
"""A read-only object store on loopback that is as slow, and as unreliable, as a real one.

    python origin.py ROOT [--profile s3|lan|wan|raw]      prints its URL, then serves

ROOT/bucket/key answers at URL/bucket/key, to plain HTTP clients and to path-style S3
clients with any credentials (GET, HEAD, Range, If-Match, ListObjectsV2).

    GET /_stats          {"gets", "heads", "lists", "bytes", "faults"} since the last reset
    GET /_reset          the same, then zeroes them
    GET /_set?k=v&...    changes any field of Link while running
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import json
import os
import random
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import BinaryIO
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

CHUNK = 1 << 19


@dataclasses.dataclass
class Link:
    latency_ms: float = 0  # before the first byte of each reply
    stream_mbs: float = 0  # MB/s of one connection; 0 is unlimited
    total_mbs: float = 0  # MB/s of all connections together; 0 is unlimited
    error_rate: float = 0  # share of object GETs answered 503
    cut_rate: float = 0  # share of object GETs dropped half-way through the body
    stall_rate: float = 0  # share of object GETs that wait stall_ms longer
    stall_ms: float = 2000
    ignore_range: float = 0  # 1: answer 200 with the whole object
    down: float = 0  # 1: answer everything 503
    cut_at: float = 0  # the nth request from now is dropped: half-way, if it is an object's GET
    deny_from: float = 0  # the nth request from now, and all after it, are answered 403


PROFILES = {
    "raw": Link(),
    "lan": Link(latency_ms=1),
    "s3": Link(latency_ms=30, stream_mbs=80, total_mbs=1250),
    "wan": Link(latency_ms=80, stream_mbs=20, total_mbs=125),
}


def etag(stat: os.stat_result) -> str:
    return f'"{stat.st_ino:x}{stat.st_mtime_ns:x}{stat.st_size:x}"'


def files_under(folder: str, stem: str, prefix: str) -> Iterator[tuple[str, os.DirEntry]]:
    """Each key that starts with `prefix`, and its file. `stem` is the folder's own part of it."""
    for entry in list(os.scandir(folder)):
        key = stem + entry.name
        if entry.is_file() and key.startswith(prefix):
            yield key, entry
        elif entry.is_dir() and (key.startswith(prefix) or prefix.startswith(f"{key}/")):
            yield from files_under(entry.path, f"{key}/", prefix)


class Origin(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, root: Path, link: Link, port: int) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.root, self.link = root.resolve(), link
        self.counts: Counter[str] = Counter()
        self.dice = random.Random(0)
        self._lock = threading.Lock()
        self._free_at = 0.0
        self.turns = itertools.count(1)

    def count(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self.counts[name] += amount

    def reserve(self, size: int) -> float:
        """The time at which the shared link will have carried `size` more bytes."""
        if not self.link.total_mbs:
            return 0.0
        with self._lock:
            self._free_at = max(self._free_at, time.monotonic()) + size / self.link.total_mbs / 1e6
            return self._free_at

    def handle_error(self, request: object, client_address: object) -> None:
        """Clients hang up on purpose (hedging, kills); that is not worth a traceback."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    is_cut = False
    server: Origin

    def log_message(self, format: str, *args: object) -> None:
        pass

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        if url.path in ("/_stats", "/_reset", "/_set"):
            return self.control(url.path, query)
        time.sleep(self.server.link.latency_ms / 1e3)
        path = Path(os.path.normpath(self.server.root / unquote(url.path).lstrip("/")))
        if self.server.link.down:
            return self.fail(503, "SlowDown")
        turn = next(self.server.turns)
        self.is_cut = turn == self.server.link.cut_at
        if 0 < self.server.link.deny_from <= turn:
            self.server.count("faults")
            return self.fail(403, "AccessDenied")
        if self.is_cut:
            self.server.count("faults")
            self.close_connection = True
            if self.command == "HEAD" or not path.is_file():
                return None
        if not path.is_relative_to(self.server.root):
            return self.fail(403, "AccessDenied")
        if path.is_dir() and path.parent == self.server.root:
            return self.list_objects(path, query)
        self.server.count("heads" if self.command == "HEAD" else "gets")
        if not path.is_file():
            return self.fail(404, "NoSuchKey")
        with path.open("rb") as file:
            self.send_object(file)

    do_HEAD = do_GET

    def control(self, verb: str, query: dict[str, str]) -> None:
        counts = {k: self.server.counts[k] for k in ("gets", "heads", "lists", "bytes", "faults")}
        if verb == "/_reset":
            self.server.counts.clear()
        changes = {k: float(v) for k, v in query.items()}
        if changes:
            self.server.turns = itertools.count(1)
        self.server.link = dataclasses.replace(self.server.link, **changes)
        self.reply(200, json.dumps(counts), "application/json")

    def list_objects(self, bucket: Path, query: dict[str, str]) -> None:
        self.server.count("lists")
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter", "")
        after = query.get("continuation-token") or query.get("start-after", "")
        rows = {}
        for key, file in files_under(str(bucket), "", prefix):
            if delimiter and delimiter in key[len(prefix) :]:
                rows[key[: key.index(delimiter, len(prefix)) + len(delimiter)]] = None
            else:
                rows[key] = file
        keys = sorted(key for key in rows if key > after)
        page = keys[: max(1, min(1000, int(query.get("max-keys", 1000))))]
        more = len(page) < len(keys)
        token = f"<NextContinuationToken>{escape(page[-1])}</NextContinuationToken>" if more else ""
        self.reply(
            200,
            f"<ListBucketResult><Name>{escape(bucket.name)}</Name><KeyCount>{len(page)}</KeyCount>"
            f"<IsTruncated>{str(more).lower()}</IsTruncated>{token}"
            f"{''.join(self.row(key, rows[key]) for key in page)}</ListBucketResult>",
        )

    def row(self, key: str, file: os.DirEntry | None) -> str:
        if file is None:
            return f"<CommonPrefixes><Prefix>{escape(key)}</Prefix></CommonPrefixes>"
        stat = file.stat()
        stamp = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(stat.st_mtime))
        return (
            f"<Contents><Key>{escape(key)}</Key><LastModified>{stamp}</LastModified>"
            f"<ETag>{self.listed_etag(stat)}</ETag><Size>{stat.st_size}</Size></Contents>"
        )

    def listed_etag(self, stat: os.stat_result) -> str:
        return etag(stat)

    def send_object(self, file: BinaryIO) -> None:
        link, stat = self.server.link, os.fstat(file.fileno())
        if self.headers.get("If-Match", "*").strip('"') not in ("*", etag(stat).strip('"')):
            return self.fail(412, "PreconditionFailed")
        if self.unlucky(link.error_rate):
            return self.fail(503, "SlowDown")
        if self.unlucky(link.stall_rate):
            time.sleep(link.stall_ms / 1e3)
        start, stop = 0, stat.st_size
        ranged = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        if link.ignore_range:
            ranged = None
        if ranged:
            first, last = ranged.groups()
            start = int(first) if first else max(0, stop - int(last))
            stop = min(stop, int(last) + 1) if first and last else stop
            if start >= stop:
                return self.fail(416, "InvalidRange")
        self.send_response(206 if ranged else 200)
        if ranged:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{stat.st_size}")
        self.send_header("Content-Length", str(stop - start))
        self.send_header("Content-Type", "application/octet-stream")
        self.send_header("ETag", etag(stat))
        self.send_header("Last-Modified", formatdate(stat.st_mtime, usegmt=True))
        self.end_headers()
        if self.is_cut or self.unlucky(link.cut_rate):
            stop, self.close_connection = (start + stop) // 2, True
        if self.command == "GET":
            self.send_paced(file, start, stop)

    def send_paced(self, file: BinaryIO, start: int, stop: int) -> None:
        due, rate = time.monotonic(), self.server.link.stream_mbs * 1e6
        while start < stop:
            size = min(CHUNK, stop - start)
            due = max(due + (size / rate if rate else 0), self.server.reserve(size))
            if (wait := due - time.monotonic()) > 0:
                time.sleep(wait)
            self.server.count("bytes", size)
            self.connection.sendfile(file, start, size)
            start += size

    def unlucky(self, rate: float) -> bool:
        hit = self.command == "GET" and self.server.dice.random() < rate
        self.server.count("faults", hit)
        return hit

    def fail(self, status: int, code: str) -> None:
        self.reply(status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>")

    def reply(self, status: int, text: str, kind: str = "application/xml") -> None:
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("root", type=Path)
    parser.add_argument("--profile", choices=PROFILES, default="s3")
    parser.add_argument("--port", type=int, default=0)
    args = parser.parse_args()
    origin = Origin(args.root, PROFILES[args.profile], args.port)
    print(f"http://127.0.0.1:{origin.server_address[1]}", flush=True)
    origin.serve_forever()
