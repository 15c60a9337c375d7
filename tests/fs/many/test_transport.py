"""Requests over libcurl: TLS, proxies, redirects, slow replies, descriptors and forks."""

import os
import socket
import ssl
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress

import pytest
import trustme

from millpond.cache import CacheStats
from millpond.fs._stores.transport import TransientError, Transport, _curl, _lines
from tests.support.reading import BLOCK, cached, noise
from tests.support.web import Site, refusing, running

DATA = noise(3 * BLOCK + 5)
CA = trustme.CA()


@contextmanager
def raw_server(*conversations):
    """Each connection in turn gets one of the functions, and later ones the last."""

    def converse(number, connection):
        with suppress(OSError), connection:
            conversations[min(number, len(conversations) - 1)](connection)

    def accept():
        with suppress(OSError):
            for number in range(1000):
                arguments = number, server.accept()[0]
                threading.Thread(target=converse, args=arguments, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{server.getsockname()[1]}"
        server.shutdown(socket.SHUT_RDWR)


def answering(reply):
    def converse(connection):
        while request := connection.recv(2**16):
            head = reply.partition(b"\r\n\r\n")[0]
            connection.sendall(head + b"\r\n\r\n" if request.startswith(b"HEAD") else reply)

    return converse


WHOLE = answering(b'HTTP/1.1 200 OK\r\nETag: "1"\r\nContent-Length: 5\r\n\r\nbytes')


def over_tls(converse, name="127.0.0.1"):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    CA.issue_cert(name).configure_cert(context)
    return lambda connection: converse(context.wrap_socket(connection, server_side=True))


@pytest.fixture
def trusted(tmp_path, monkeypatch):
    CA.cert_pem.write_to_path(path := tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(path))


def get(url, headers=(), **options):
    reply = Transport(CacheStats(), **options).request("GET", url, dict(headers), name="it")
    data = b"".join(iter(lambda: reply.read(2**20), b""))
    reply.close()
    return data


def test_a_cut_handshake_is_tried_again(trusted, quick_retries):
    with raw_server(lambda connection: connection.recv(100), over_tls(WHOLE)) as host:
        assert cached("https").cat_file(f"https://{host}/a") == b"bytes"


def test_an_unknown_authority_is_refused_with_the_way_out():
    with raw_server(over_tls(WHOLE)) as host:
        with pytest.raises(OSError, match="SSL_CERT_FILE") as refusal:
            cached("https").cat_file(f"https://{host}/a")
        assert not isinstance(refusal.value, ConnectionError)
        assert get(f"https://{host}/a", verify=False) == b"bytes"
        with pytest.raises(OSError, match="SSL_CERT_FILE"):  # though a connection is open
            get(f"https://{host}/a")


def test_a_certificate_for_another_host_is_refused(trusted):
    refused = pytest.raises(OSError, match="certificate")
    with raw_server(over_tls(WHOLE, "other.example")) as host, refused:
        get(f"https://{host}/a")


def test_each_place_that_python_trusts_is_tried(tmp_path, monkeypatch):
    CA.cert_pem.write_to_path(path := tmp_path / "ca.pem")
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setattr("certifi.where", lambda: str(path))
    with raw_server(over_tls(WHOLE)) as host:
        assert get(f"https://{host}/a") == b"bytes"


def test_a_forked_child_leaves_its_parents_connection_alone(trusted):
    connections = []
    with raw_server(over_tls(lambda it: (connections.append(it), WHOLE(it)))) as host:
        code = f"""if True:
            import fsspec, gc, os, sys
            fs = fsspec.filesystem("millpond+https")
            def read(name):
                assert fs.open("https://{host}/" + name).read() == b"bytes"
                assert fs.cat_file("https://{host}/cat" + name) == b"bytes"
            read("a")
            if not os.fork():
                read("b")
                gc.collect()
                sys.exit()
            assert os.wait()[1] == 0
            read("c")
            assert fs.stats().retries == 0
        """
        subprocess.run([sys.executable, "-W", "ignore", "-c", code], check=True, timeout=60)
    assert len(connections) == 4  # two for each process, and none made again


@pytest.mark.parametrize("pause", [0.01, 30])
def test_a_trickle_counts_as_silence(pause):
    def trickle(connection):
        connection.recv(2**16)
        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 100000\r\n\r\n")
        while connection.send(b"x"):
            time.sleep(pause)

    with raw_server(trickle) as host, pytest.raises(TransientError, match=r"in 0\.3 s"):
        get(f"http://{host}/a", silence=0.3)


def test_silence_is_counted_from_the_last_progress(site, monkeypatch):
    site.intercept = lambda _: (200, {"Content-Length": 2**21}, bytes(2**20))
    reply = Transport(CacheStats(), silence=2).request("GET", site.url("a"), {}, name="it")
    assert len(reply.read(2**20)) == 2**20
    waits, wait = [], _curl.Driver.wait
    monkeypatch.setattr(_curl.Driver, "wait", lambda *it: waits.append(it[0]) or wait(*it))
    with pytest.raises(TransientError, match="in 2 s"):
        reply.read(1)
    assert waits.count(waits[-1]) <= 2 / _lines._POLL_SECONDS + 2


def test_a_reply_that_stops_midway_is_cut_early_but_its_repeat_is_waited_for():
    def slow(connection, *, goes_on=True):
        connection.recv(2**16)
        time.sleep(0.6)
        connection.sendall(b"HTTP/1.1 206 Partial\r\nContent-Length: 5\r\n\r\nby")
        time.sleep(0.6) if goes_on else connection.recv(1)
        connection.sendall(b"tes")

    transport = Transport(CacheStats(), silence=60, midway_silence=0.2)
    with raw_server(lambda it: slow(it, goes_on=False), slow) as host:
        reply = transport.request("GET", f"http://{host}/a", {}, name="it")
        with closing(reply), pytest.raises(TransientError, match=r"in 0\.2 s"):
            reply.read(5)
        assert transport.request("GET", f"http://{host}/a", {}, name="it").read(5) == b"bytes"


def test_a_reader_that_pauses_is_no_stall(site):
    data = site.put("a", noise(2**23))
    reply = Transport(CacheStats(), silence=0.5).request("GET", site.url("a"), {}, name="it")
    first = reply.read(10)
    time.sleep(0.7)
    assert first + reply.read(2**23) == data


def test_what_came_before_a_cut_is_given_first():
    def cut(connection):
        connection.recv(2**16)
        connection.sendall(b"HTTP/1.1 103\r\n\r\nHTTP/1.1 200\r\nContent-Length: 9\r\n\r\nabc")

    with raw_server(cut) as host:
        reply = Transport(CacheStats()).request("GET", f"http://{host}/a", {}, name="it")
        assert (reply.status, reply.read(9)) == (200, b"abc")
        with pytest.raises(TransientError):
            reply.read(9)


def test_cookies_and_raw_names_survive_a_redirect(site):
    site.put("größe ü", DATA)
    redirect = {"Location": "/größe ü".encode().decode("latin-1"), "Set-Cookie": "guest=1; Path=/"}

    def portal(request):
        if request.path == "/share":
            return 302, redirect, b""
        return request.headers.get("Cookie") != "own=2; guest=1" and (403, {}, b"")

    site.intercept = portal
    assert get(site.url("share"), {"cookie": "own=2"}) == DATA


def test_a_redirect_cannot_lead_to_a_local_file(site, tmp_path):
    (tmp_path / "secret").write_text("secret")
    site.intercept = refusing(302, Location=(tmp_path / "secret").as_uri())
    with pytest.raises(OSError, match="check the URL"):
        get(site.url("a"))


def test_a_header_cannot_add_lines_to_the_request(site):
    with pytest.raises(OSError, match="'X-Name' holds a line break"):
        get(site.url("a"), {"X-Name": "a\r\nX-Other: b"})
    assert not site.log


def test_proxy_variables_are_read_at_each_request(site, monkeypatch):
    site.put("a", b"direct")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    transport = Transport(CacheStats())

    def read():
        return transport.request("GET", site.url("a"), {}, name="it").read(99)

    with running(Site()) as proxy:
        proxy.put("a", b"proxied")
        monkeypatch.setenv("ALL_PROXY", proxy.endpoint)
        assert (read(), get(site.url("a"), all_proxy=True)) == (b"direct", b"proxied")
        monkeypatch.setenv("HTTP_PROXY", proxy.endpoint.replace("://", "://user:p%40ss@"))
        assert read() == b"proxied"
        assert proxy.log[-1].headers["Proxy-Authorization"] == "Basic dXNlcjpwQHNz"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert read() == b"direct"


def test_idle_connections_to_many_hosts_leave_descriptors_free(site):
    site.put("a", b"bytes")
    code = f"""if True:
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        from millpond.cache import CacheStats
        from millpond.fs._stores.transport import Transport
        for number in range(10):  # a login makes it another origin
            url = "{site.url("a")}".replace("://", f"://user{{number}}@")
            transport = Transport(CacheStats())
            for reply in [transport.request("GET", url, {{}}, name="it") for _ in range(16)]:
                assert reply.read(9) == b"bytes"
                reply.close()
    """
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
