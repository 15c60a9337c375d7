"""curl through the proxy, beside nginx and beside reading without a proxy."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from xxhash import xxh3_64

from benchmarks.harness import medians, report, run_python
from benchmarks.store_inputs import LARGE_BYTES, SMALL_BYTES, SMALL_COUNT
from tests.gateways.running import Proxy, proxy_for, until
from tests.support.servers import free_ports
from tests.support.store import LoopbackStore
from tests.support.tls_store import NGINX

Stores = Mapping[str, LoopbackStore]

NGINX_CONFIG = """
{user} daemon off; worker_processes auto; pid {work}/pid; error_log stderr crit;
events {{}}
http {{
  access_log off; sendfile on; tcp_nopush on; keepalive_requests 1000000; open_file_cache max=9999;
  client_body_temp_path {work}; proxy_temp_path {work}; fastcgi_temp_path {work};
  uwsgi_temp_path {work}; scgi_temp_path {work};
  server {{ listen 127.0.0.1:{port} reuseport; root "{root}"; }}
}}
"""
DIRECT_READ = """
import time, fsspec, s3fs, millpond.fs
fs = fsspec.filesystem("millpond", target_protocol="s3")
fs.cat_file("bucket/small/00000")
started = time.perf_counter()
with fs.open("bucket/large") as file:
    while file.read(2**20):
        pass
print(time.perf_counter() - started)
"""


@contextmanager
def nginx_for(root: Path) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as work:
        (port,), user = free_ports(1), "user root root;" * (os.geteuid() == 0)
        config = Path(work, "nginx.conf")
        config.write_text(NGINX_CONFIG.format(user=user, work=work, port=port, root=root))
        with subprocess.Popen([str(NGINX), "-e", "stderr", "-c", config]) as server:
            try:
                until(Path(work, "pid").exists)
                yield f"http://127.0.0.1:{port}"
            finally:
                server.terminate()


def curl(url: str, size: int, *, clients: int = 1) -> float:
    """Seconds until each of the clients has had all `size` bytes."""
    command = ["curl", "-fsS", "-o", os.devnull, "-w", "%{size_download}\n", url]
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        outputs = list(pool.map(subprocess.check_output, [command] * clients))
    seconds = time.perf_counter() - started
    assert all(sum(map(int, it.split())) == size for it in outputs)
    return seconds


def warm(stores: Stores, rounds: int) -> None:
    store = next(iter(stores.values()))
    small = f"small/[00000-{SMALL_COUNT // 4 - 1:05}]", SMALL_COUNT // 4 * SMALL_BYTES
    with (
        nginx_for(store.bucket.parent) as nginx,
        proxy_for(store.s3(), **store.environment, MILLPOND_MAX_STALENESS="1h") as proxy,
    ):
        proxy.ask("/bucket?list-type=2&prefix=small/&delimiter=/")
        for claim, (key, size), clients, target in [
            ("1 GB to one client", ("large", LARGE_BYTES), 1, 0.5),
            ("1 GB to each of four clients", ("large", LARGE_BYTES), 4, 0.5),
            ("1,000 objects of 20 kB in turn", small, 1, None),
        ]:
            bases = {"millpond": proxy.base, "nginx": nginx}
            jobs = {
                name: partial(curl, f"{base}/bucket/{key}", size, clients=clients)
                for name, base in bases.items()
            }
            for job in jobs.values():
                job()
            found = medians(jobs, rounds=rounds)
            share = found["nginx"] / found["millpond"]
            report(f"proxy, warm, {claim}, share of nginx's speed", share, at_least=target)


def cold(stores: Stores, rounds: int) -> None:
    def proxied(store: LoopbackStore) -> float:
        with proxy_for(store.s3(), **store.environment) as proxy:
            proxy.ask("/bucket/small/00000")
            return curl(f"{proxy.base}/bucket/large", LARGE_BYTES)

    def direct(store: LoopbackStore) -> float:
        with tempfile.TemporaryDirectory() as cache:
            variables = store.environment | {"MILLPOND_CACHE_DIR": cache}
            return run_python("-c", DIRECT_READ, environment=variables).result

    for link, store in stores.items():
        jobs = {"proxy": partial(proxied, store), "direct": partial(direct, store)}
        found = medians(jobs, rounds=rounds, prime_bytes=5 * 2**29)
        claim = f"proxy, cold 1 GB on {link}, share of a direct read's speed"
        report(claim, found["direct"] / found["proxy"], at_least=0.8)


def crowd(stores: Stores, rounds: int) -> None:
    store = list(stores.values())[-1]
    data = store.put("crowded", os.urandom(5 * 10**7))

    def checksum(proxy: Proxy, _: int) -> bytes:
        with closing(proxy.connect()) as connection:
            connection.request("GET", "/bucket/crowded")
            reply, digest = connection.getresponse(), xxh3_64()
            while part := reply.read(2**18):
                digest.update(part)
        return digest.digest()

    with proxy_for(store.s3(), **store.environment) as proxy, ThreadPoolExecutor(200) as pool:
        store.reset()
        started = time.perf_counter()
        assert set(pool.map(partial(checksum, proxy), range(200))) == {xxh3_64(data).digest()}
        behind = {"seconds": time.perf_counter() - started}
        claim = "proxy, 200 clients at once of a cold 50 MB, copies taken from the store"
        report(claim, store.stats()["bytes"] / len(data), at_most=1, behind=behind)
        if sys.platform == "linux":
            report("its peak memory, MB", proxy.peak_bytes() / 1e6)


CASES = {"proxy-warm": warm, "proxy-cold": cold, "proxy-crowd": crowd}
