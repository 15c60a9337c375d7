"""A folder served over HTTPS by nginx, as path-style S3 that takes any credentials.

origin.py imitates a store's latency, but it is Python and costs as much CPU as its client. This
one is cheap and speaks TLS, as every real store does, so it shows what a byte costs the client.
"""

import grp
import os
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from http.client import HTTPSConnection
from pathlib import Path

from tests.support.origin import Handler, Link, Origin
from tests.support.store import LoopbackStore

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")

_CONFIG = """
{user} daemon off; master_process off; pid {work}/pid; error_log stderr crit;
events {{ worker_connections 4096; }}
http {{
  log_format counts "$request_method $body_bytes_sent $status $proxy_port";
  access_log {work}/requests counts; keepalive_requests 1000000; output_buffers 2 512k;
  client_body_temp_path {work}; proxy_temp_path {work}; fastcgi_temp_path {work};
  uwsgi_temp_path {work}; scgi_temp_path {work}; proxy_max_temp_file_size 0;
  server {{
    listen 127.0.0.1:{port} ssl backlog=4096; root "{root}";
    ssl_certificate {work}/server.pem; ssl_certificate_key {work}/server.key;
    ssl_protocols TLSv1.2 TLSv1.3; ssl_conf_command Ciphersuites TLS_AES_128_GCM_SHA256;
    location = /_settle {{ access_log off; return 204; }}
    location ~ ^/[^/]+/?$ {{ proxy_pass http://127.0.0.1:{lister_port}; }}
    location / {{ try_files $uri @missing; }}
    location @missing {{
      default_type application/xml;
      return 404 "<Error><Code>NoSuchKey</Code><Message>NoSuchKey</Message></Error>";
    }}
  }}
}}
"""
CA_VARIABLES = ("AWS_CA_BUNDLE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


class TlsStore(LoopbackStore):
    """Like a LoopbackStore, but without latency or faults. `ca_file` signed its certificate."""

    def __init__(self, endpoint, bucket, work):
        super().__init__(endpoint, bucket)
        self.ca_file, self._log = str(work / "ca.pem"), work / "requests"
        self.environment |= dict.fromkeys(CA_VARIABLES, self.ca_file)

    def put(self, key, data):
        """nginx makes an ETag from the size and the second, so a new version gets a later one."""
        target = self.bucket / key
        later = max(time.time(), target.stat().st_mtime + 1 if target.exists() else 0)
        super().put(key, data)
        os.utime(target, (later, later))
        return data

    def _control(self, verb, **query):
        assert verb in ("stats", "reset"), "nginx has no link to set"
        self._settle()
        counts = Counter(gets=0, heads=0, lists=0, bytes=0, faults=0)
        for line in self._log.read_text().splitlines():
            method, size, status, lister = line.split()
            kind = "lists" if lister != "-" else "heads" if method == "HEAD" else "gets"
            counts[kind] += 1
            counts["bytes"] += int(size) if kind == "gets" and status in ("200", "206") else 0
        if verb == "reset":
            os.truncate(self._log, 0)
        return dict(counts)

    def _settle(self):
        """nginx logs a request after its reply, but before it turns to another."""
        context = ssl.create_default_context(cafile=self.ca_file)
        connection = HTTPSConnection(self.endpoint.removeprefix("https://"), context=context)
        connection.request("GET", "/_settle")
        connection.getresponse().read()
        connection.close()


@contextmanager
def serve_tls(root, *, bucket="bucket"):
    """Serves `root`. Needs nginx (see `NGINX`) and openssl."""
    root = Path(root).resolve()
    (root / bucket).mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:

        def start(*command, **options):
            process = stack.enter_context(subprocess.Popen(command, text=True, **options))
            stack.callback(process.kill)
            return process

        work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        repository = Path(__file__).parents[2]
        lister = start(
            sys.executable, "-S", "-m", __name__, root, cwd=repository, stdout=subprocess.PIPE
        )
        make_certificates(work)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        ports = {"port": port, "lister_port": int(lister.stdout.readline())}
        # As root, nginx looks up a group to change to, and some builds' default does not exist.
        user = f"user root {grp.getgrgid(0).gr_name};" if os.geteuid() == 0 else ""
        (work / "nginx.conf").write_text(_CONFIG.format(work=work, root=root, user=user, **ports))
        server = start(NGINX, "-e", "stderr", "-c", work / "nginx.conf")
        while not _is_listening(port):
            assert server.poll() is None, "nginx did not start"
            time.sleep(0.01)
        yield TlsStore(f"https://127.0.0.1:{port}", root / bucket, work)


def make_certificates(work):
    def certify(name, *options):
        command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2"]
        command += ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run([*command, *options], cwd=work, check=True, capture_output=True)

    certify("ca", "-addext", "keyUsage=keyCertSign")
    certify(
        "server",
        *("-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"),
        *("-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1"),
    )


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class _Lister(Handler):
    """nginx cannot list a bucket, so it passes those requests here."""

    def listed_etag(self, stat):
        return f'"{int(stat.st_mtime):x}-{stat.st_size:x}"'


if __name__ == "__main__":
    origin = Origin(Path(sys.argv[1]), Link(), 0)
    origin.RequestHandlerClass = _Lister
    print(origin.server_address[1], flush=True)
    origin.serve_forever()
