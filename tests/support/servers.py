"""Other people's servers, on loopback. `.ci/install-servers` installs them; without, tests skip."""

import base64
import http.client
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import fsspec
import pytest

_STARTUP_SECONDS = 90

# gcsfs reads this on import. Otherwise it asks for each bucket's type through a gRPC API.
os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"


def free_ports(count):
    """Each is left in TIME_WAIT, so for a minute the kernel gives it to no other test."""
    ports = []
    for _ in range(count):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            ports.append(probe.getsockname()[1])
            with socket.create_connection(probe.getsockname()) as client:
                probe.accept()[0].close()
                client.recv(1)
    return ports


@contextmanager
def _running(program, arguments, *, port, files=None, environment=None):
    if not shutil.which(program):
        pytest.skip(f"{program} is not on PATH; see .ci/install-servers")
    # Not pytest's folder, whose path is too long for the sockets that SeaweedFS makes.
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        for name, text in (files or {}).items():
            Path(folder, name).write_text(text)
        process = subprocess.Popen(
            [program, *arguments],
            cwd=folder,
            env={"PATH": os.environ["PATH"], "HOME": folder, **(environment or {})},
            stdout=log,
            stderr=log,
        )
        try:
            deadline = time.monotonic() + _STARTUP_SECONDS
            while not _is_listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    pytest.fail(f"{program} did not start:\n{Path(log.name).read_text()[-3000:]}")
                time.sleep(0.05)
            yield
        finally:
            process.kill()
            process.wait()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="session")
def seaweedfs():
    with running_seaweedfs() as options:
        yield options


@contextmanager
def running_seaweedfs(certificate=None):
    """s3fs's options for a SeaweedFS that checks signatures, and has a bucket named "bucket".

    With a `certificate`, a pair of its file and its key's, the endpoint is one for TLS.
    """
    key, secret = "millpondtests", "s3cret/of+the/tests"
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": key, "secretKey": secret}],
        "actions": ["Admin", "Read", "Write", "List", "Tagging"],
    }
    services = ("master", "volume", "filer", "s3")
    names = [f"{service}.port{kind}" for service in services for kind in ("", ".grpc")]
    names += ["s3.port.https"] if certificate else []
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    arguments = [
        *("server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.metrics.address=", "-metricsPort=0"),
        *("-master.peers=none", "-master.volumeSizeLimitMB=256", "-volume.max=64"),
        *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-volume.minFreeSpace=0"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    if certificate:
        arguments += [f"-s3.cert.file={certificate[0]}", f"-s3.key.file={certificate[1]}"]
    files = {"s3.json": json.dumps({"identities": [identity]})}
    with _running("weed", arguments, port=ports["s3.port"], files=files):
        endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        options = {"key": key, "secret": secret, "endpoint_url": endpoint}
        fsspec.filesystem("s3", skip_instance_cache=True, **options).mkdir("bucket")
        _make_volumes(ports["master.port"])
        if certificate:
            options["endpoint_url"] = f"https://127.0.0.1:{ports['s3.port.https']}"
        yield options


def _make_volumes(master_port):
    """A new master takes 15 s over a bucket's volumes, and writes stall or fail until then."""
    connection = http.client.HTTPConnection("127.0.0.1", master_port, timeout=_STARTUP_SECONDS)
    deadline = time.monotonic() + _STARTUP_SECONDS
    while True:
        with closing(connection):
            connection.request("GET", "/vol/grow?collection=bucket&count=7")
            reply = json.load(connection.getresponse())
        if "error" not in reply:
            return
        if time.monotonic() > deadline:
            pytest.fail(f"SeaweedFS made no volumes: {reply['error']}")
        time.sleep(0.2)  # its volume server may not have joined yet


@pytest.fixture(scope="session")
def azurite():
    """adlfs's options for Azurite, which has a container named "bucket".

    With a connection string, adlfs leaves Azure's default chain of credentials alone.
    """
    (port,), key = free_ports(1), base64.b64encode(b"s3cret of the tests").decode()
    # This release sends no telemetry, and has no switch for it.
    arguments = ["--blobHost", "127.0.0.1", "--blobPort", str(port), "--silent"]
    arguments += ["--inMemoryPersistence", "--skipApiVersionCheck"]
    accounts = {"AZURITE_ACCOUNTS": f"tests:{key}"}
    with _running("azurite-blob", arguments, port=port, environment=accounts):
        options = {
            "connection_string": "DefaultEndpointsProtocol=http;AccountName=tests;"
            f"AccountKey={key};BlobEndpoint=http://127.0.0.1:{port}/tests;"
        }
        fsspec.filesystem("az", skip_instance_cache=True, **options).mkdir("bucket")
        yield options


@pytest.fixture(scope="session")
def gcs_emulator():
    """gcsfs's options for gcp-storage-emulator, which has a bucket named "bucket"."""
    (port,) = free_ports(1)
    arguments = ["start", "--host=127.0.0.1", f"--port={port}", "--default-bucket=bucket"]
    with _running("gcp-storage-emulator", [*arguments, "--in-memory", "--quiet"], port=port):
        yield gcs_options(f"http://127.0.0.1:{port}")


def gcs_options(endpoint):
    assert fsspec.get_filesystem_class("gs").__module__ == "gcsfs.core"
    return {"token": "anon", "project": "tests", "endpoint_url": endpoint}
