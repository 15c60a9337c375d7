import time

import pytest

from millpond.fs._stores.transport import _retries
from tests.support.servers import azurite, gcs_emulator, seaweedfs  # noqa: F401
from tests.support.web import Site, running


@pytest.fixture
def site():
    with running(Site()) as site:
        yield site


@pytest.fixture
def wait(monkeypatch):
    """Moves this process's clock on by some seconds."""

    def wait(seconds):
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() + seconds)

    return wait


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(_retries, "_MAX_DELAY_SECONDS", 0)
