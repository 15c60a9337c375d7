"""The gateways as users start them, for tests and benchmarks."""

import http.client
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

MILLPOND = [sys.executable, "-m", "millpond.cli"]
CAN_MOUNT = bool(shutil.which("fusermount3")) and os.access("/dev/fuse", os.R_OK | os.W_OK)


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


class Gateway:
    def __init__(self, process, log):
        self.process, self._log = process, log

    def log(self):
        return Path(self._log.name).read_text()

    def peak_bytes(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024


class Proxy(Gateway):
    def __init__(self, process, log):
        super().__init__(process, log)
        self.base = process.stdout.readline().strip()
        assert self.base, self.log()
        self.port = urlsplit(self.base).port

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def ask(self, path, method="GET", body=None, **headers):
        """The path is sent exactly as it is spelled."""
        with closing(self.connect()) as connection:
            headers = {name.replace("_", "-"): value for name, value in headers.items()}
            connection.request(method, path, body, headers)
            reply = connection.getresponse()
            return Answer(reply.status, reply.headers, reply.read())

    def metric(self, name):
        families = text_string_to_metric_families(self.ask("/metrics").body.decode())
        return sum(it.value for family in families for it in family.samples if it.name == name)

    def boto3(self, secret="any"):
        import boto3
        from botocore.config import Config

        keys = {"aws_access_key_id": "any", "aws_secret_access_key": secret}
        once = Config(retries={"total_max_attempts": 1})
        return boto3.client("s3", endpoint_url=self.base, config=once, **keys)


@contextmanager
def _running(command, environment):
    """With an empty cache of its own, unless the environment names one."""
    with tempfile.TemporaryDirectory() as cache, tempfile.NamedTemporaryFile("w") as log:
        own = {"MILLPOND_CACHE_DIR": cache, "XDG_CONFIG_HOME": f"{cache}/none"}
        variables = os.environ | own | {name: str(it) for name, it in environment.items()}
        with subprocess.Popen(
            list(map(str, command)), env=variables, stdout=subprocess.PIPE, stderr=log, text=True
        ) as process:
            try:
                yield process, log
            finally:
                process.terminate()
                try:
                    process.wait(30)
                finally:
                    process.kill()


@contextmanager
def proxy_for(*arguments, **environment):
    with _running([*MILLPOND, "proxy", *arguments, "--port", 0], environment) as started:
        yield Proxy(*started)


@contextmanager
def mounted_by(command, folder, **environment):
    with _running(command, environment) as started:
        gateway = Gateway(*started)
        until(lambda: os.path.ismount(folder) or gateway.process.poll() is not None)
        assert gateway.process.poll() is None, gateway.log()
        yield gateway


def mount_of(url, folder, **environment):
    return mounted_by([*MILLPOND, "mount", url, folder], folder, **environment)


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.01)
