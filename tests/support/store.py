"""A running origin.py, with the handles that tests and benchmarks need."""

import json
import os
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode

# Cloud clients look for metadata servers and real accounts unless told otherwise.
LOOPBACK_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


class LoopbackStore:
    """Files under `bucket` answer at `s3(key)` and `http(key)`."""

    def __init__(self, endpoint, bucket):
        self.endpoint, self.bucket = endpoint, bucket
        self.environment = {**LOOPBACK_ENVIRONMENT, "AWS_ENDPOINT_URL": endpoint}

    def s3(self, key=""):
        return f"s3://{self.bucket.name}/{key}"

    def http(self, key=""):
        return f"{self.endpoint}/{self.bucket.name}/{key}"

    def put(self, key, data):
        """Creates or atomically replaces an object."""
        target, draft = self.bucket / key, self.bucket.with_suffix(".draft")
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(data)
        draft.replace(target)
        return data

    def stats(self):
        """gets, heads, lists, bytes and faults since the last reset."""
        return self._control("stats")

    def requests(self):
        counts = self.stats()
        return counts["gets"] + counts["heads"] + counts["lists"]

    def reset(self):
        return self._control("reset")

    def set(self, **link):
        """Changes fields of origin.Link, such as latency_ms, error_rate or down."""
        self._control("set", **link)

    def _control(self, verb, **query):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{self.endpoint}/_{verb}?{urlencode(query)}") as reply:
            return json.load(reply)


@contextmanager
def serve(root, *, profile="raw", bucket="bucket"):
    """Serves `root` from another process, so that it shares no GIL with its clients."""
    folder = Path(root, bucket)
    folder.mkdir(parents=True, exist_ok=True)
    script = Path(__file__).with_name("origin.py")
    command = [sys.executable, "-S", script, root, "--profile", profile]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield LoopbackStore(process.stdout.readline().strip(), folder)
        finally:
            process.kill()
