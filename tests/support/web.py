"""Small web servers on loopback: a site whose manners can be changed, and a mock of the Hub."""

import gzip
import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit


class Request(NamedTuple):
    method: str
    path: str
    query: dict
    headers: object


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url = urlsplit(self.path)
        request = Request(self.command, url.path, dict(parse_qsl(url.query)), self.headers)
        site = self.server.site
        site.log.append(request)
        status, headers, body = site.intercept(request) or site.answer(request)
        chunked = "Transfer-Encoding" in headers
        self.send_response(status)
        for name, value in (({} if chunked else {"Content-Length": len(body)}) | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            chunk = b"%x\r\n%s\r\n" % (len(body), body) if body else b""
            self.wfile.write(chunk + b"0\r\n\r\n" if chunked else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        """Clients hang up on purpose."""


@contextmanager
def running(site, tls=None):
    """`tls` is a server's SSLContext."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        if tls:  # each handshake is then made on its connection's own thread
            server.socket = tls.wrap_socket(server.socket, True, do_handshake_on_connect=False)
        scheme = "https" if tls else "http"
        server.site, site.endpoint = site, f"{scheme}://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield site
        finally:
            server.shutdown()


def refusing(status, **headers):
    """An `intercept` that gives every request this status."""
    return lambda request: (status, headers, b"")


def ranged(request, headers, body):
    if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))):
        return 200, headers, body
    start, stop = int(span[1]), min(int(span[2] or len(body)) + 1, len(body))
    if start >= stop:
        return 416, {"Content-Range": f"bytes */{len(body)}"}, b""
    headers = headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(body)}"}
    return 206, headers, body[start:stop]


class Site:
    """Serves what was `put`, with a page of links for each folder.

    `intercept(request)` may answer first, with (status, headers, body).
    """

    validator = "etag"  # or "weak", "date", "recent date", None
    head = "honest"  # or "refused", "empty"
    ranges = sized = True
    packs = False

    def __init__(self):
        self.files, self.stamps, self.log = {}, {}, []
        self.intercept = lambda request: None

    def url(self, name=""):
        return f"{self.endpoint}/{name}"

    def put(self, name, data):
        self.files[name] = data
        self.stamps[name] = self.stamps.get(name, 10**9) + 1
        return data

    def count(self, method):
        return sum(request.method == method for request in self.log)

    def answer(self, request):
        name = unquote(request.path[1:])
        if request.method == "HEAD" and self.head != "honest":
            return (405 if self.head == "refused" else 200), {}, b""
        if name not in self.files:
            return self._index(name)
        body = self.files[name]
        tag = f'"{hashlib.md5(body).hexdigest()}"'
        headers = {"Content-Type": "application/octet-stream"} | {
            "etag": {"ETag": tag},
            "weak": {"ETag": f"W/{tag}"},
            "date": {"Last-Modified": formatdate(self.stamps[name], usegmt=True)},
            "recent date": {"Last-Modified": formatdate(time.time(), usegmt=True)},
            None: {},
        }[self.validator]
        if self.packs:
            body, headers["Content-Encoding"] = gzip.compress(body, 1, mtime=0), "gzip"
        if not self.sized:
            return 200, headers | {"Transfer-Encoding": "chunked"}, body
        return ranged(request, headers, body) if self.ranges else (200, headers, body)

    def _index(self, folder):
        prefix = f"{folder.rstrip('/')}/".lstrip("/")
        inside = [name.removeprefix(prefix) for name in self.files if name.startswith(prefix)]
        links = sorted({"".join(name.partition("/")[:2]) for name in inside})
        page = "".join(f'<a href="{quote(link)}">link</a>' for link in links)
        return (200 if links else 404), {"Content-Type": "text/html"}, page.encode()


class Hub(Site):
    """The parts of the Hugging Face Hub's API that reading needs. Files redirect to `storage`."""

    token = "hf_s3cretT0ken"
    page_size = 3

    def __init__(self, storage):
        super().__init__()
        self.storage, self.commits, self.branches = storage, {}, {}
        self.gated, self.private = set(), set()

    def commit(self, repo, files, branch="main"):
        """`repo` is as in a URL: "owner/name" or "datasets/owner/name"."""
        commit = hashlib.sha1(repr((repo, files)).encode()).hexdigest()
        self.commits[repo, commit], self.branches[repo, branch] = files, commit
        return commit

    def answer(self, request):
        api = re.fullmatch(r"/api/(.+?)/(revision|tree)/([^/]+)/?(.*)", request.path)
        match = api or re.fullmatch(r"/(.+?)/(resolve)/([^/]+)/(.*)", request.path)
        repo, verb, revision, inner = map(unquote, match.groups())
        repo = repo.removeprefix("models/")
        allowed = request.headers.get("Authorization") == f"Bearer {self.token}"
        if (repo, "main") not in self.branches or (repo in self.private and not allowed):
            status = 404 if "Authorization" in request.headers else 401
            return status, {"X-Error-Code": "RepoNotFound"}, b""
        commit = self.branches.get((repo, revision), revision)
        if (files := self.commits.get((repo, commit))) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if verb == "revision":
            return 200, {}, json.dumps({"id": repo, "sha": commit}).encode()
        if verb == "tree":
            return self._tree(request, files, inner)
        if repo in self.gated and not allowed:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        name = hashlib.sha1(files[inner]).hexdigest()
        self.storage.put(name, files[inner])
        return 302, {"Location": self.storage.url(f"{name}?Signature=s3cretSignature")}, b""

    def _tree(self, request, files, folder):
        prefix, items = f"{folder}/".lstrip("/"), {}
        for name, data in files.items():
            parts = name.removeprefix(prefix).split("/") if name.startswith(prefix) else []
            for depth in range(len(parts))[
                : None if request.query["recursive"].lower() == "true" else 1
            ]:
                path, is_file = prefix + "/".join(parts[: depth + 1]), depth == len(parts) - 1
                items[path] = {
                    "type": "file" if is_file else "directory",
                    "path": path,
                    "size": len(data) * is_file,
                    "oid": hashlib.sha1(data).hexdigest(),
                }
        if not items:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        start = int(request.query.get("cursor", 0))
        stop, headers = start + self.page_size, {}
        if stop < len(items):
            query = f"recursive={request.query['recursive']}&cursor={stop}"
            headers["Link"] = f'<{self.endpoint}{request.path}?{query}>; rel="next"'
        return 200, headers, json.dumps(list(items.values())[start:stop]).encode()
