import gc
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.origins import forking_origins
from tests.scratch import Scratch

# Only here: each module that imported these fixtures would start servers of its own.
from tests.support.servers import azurite, gcs_emulator, seaweedfs  # noqa: F401
from tests.support.startup import sitecustomize
from tests.support.store import LOOPBACK_ENVIRONMENT

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith(("MILLPOND_", "FSSPEC_"))]:
    del os.environ[name]
os.environ.update(LOOPBACK_ENVIRONMENT, JAX_PLATFORMS="cpu", HF_HUB_DISABLE_TELEMETRY="1")
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # torch's idle threads would spin on other tests' cores
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.path.dirname(sitecustomize.__file__), os.environ.get("PYTHONPATH")])
)
# A shell ignores Ctrl-C in background jobs, and the programs that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

_FAILED = pytest.StashKey[bool]()
_scratch = Scratch()


def pytest_addoption(parser):
    parser.addoption("--hub", action="store_true", help="also run tests that download models")
    parser.addoption("--corpus", type=Path, help="also check the corpus in this folder")
    parser.addoption("--lag", action="store_true", help="delay worker threads, to bring out races")


def pytest_configure(config):
    if config.getoption("lag"):
        os.environ["TESTS_LAG"] = "1"


def pytest_collection_modifyitems(config, items):
    for marker in ("hub", "corpus"):
        if not config.getoption(marker):
            extras = [item for item in items if item.get_closest_marker(marker)]
            items[:] = [item for item in items if not item.get_closest_marker(marker)]
            config.hook.pytest_deselected(items=extras)


def pytest_collection_finish():
    """Spares every later collection, here and in forked children, a walk over all the imports."""
    gc.collect()
    gc.freeze()


def pytest_exception_interact(node):
    node.stash[_FAILED] = True


@pytest.fixture
def new_folder(request, tmp_path_factory):
    """`new_folder(name)` is a folder for this test alone. It is emptied unless the test fails."""
    folders = []

    def make(name):
        folders.append(tmp_path_factory.mktemp(name))
        return folders[-1]

    yield make
    if not request.node.stash.get(_FAILED, False):
        _scratch.retire(folders)


@pytest.fixture
def tmp_path(new_folder):
    """In place of pytest's, which would give a passed test's path to the next of its name."""
    return new_folder("files")


@pytest.fixture(autouse=True)
def cache_dir(new_folder, monkeypatch):
    """Each test has an empty cache of its own, and sees none of the user's config files."""
    folder = new_folder("cache")
    monkeypatch.setenv("MILLPOND_CACHE_DIR", str(folder))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder.with_suffix(".config")))
    return folder


@pytest.fixture(autouse=True)
def no_patience(monkeypatch):
    """An outage is an error within seconds, unless a test sets `patience` or unsets this."""
    monkeypatch.setenv("MILLPOND_PATIENCE", "0")


@pytest.fixture(scope="session")
def serve_origin():
    with forking_origins() as serve:
        yield serve


@pytest.fixture
def origin(serve_origin, new_folder, monkeypatch):
    """A loopback S3 and HTTP store, which `s3://` URLs reach with no options."""
    with serve_origin(new_folder("origin")) as store:
        monkeypatch.setenv("AWS_ENDPOINT_URL", store.endpoint)
        yield store


@pytest.fixture(scope="session")
def corpus(request):
    """The corpus folder, for tests marked `corpus`."""
    return request.config.getoption("corpus").resolve()


@pytest.fixture(scope="session")
def corpus_expected(corpus):
    return json.loads((corpus / "expected.json").read_text())


@pytest.fixture
def millpond():
    """Runs the command in a new process."""

    def run(*arguments, **options):
        command = [sys.executable, "-m", "millpond.cli", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, **options)

    return run
