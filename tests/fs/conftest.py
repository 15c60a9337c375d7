import time

import pytest

from millpond.fs._stores.transport import _retries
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


@pytest.fixture
def usual_hedging(monkeypatch):
    """A request is overdue as soon as it is for users. Other tests allow it ten seconds."""
    shortest, first = _retries.usual_waits
    monkeypatch.setattr(_retries, "_MIN_OVERDUE_SECONDS", shortest)
    monkeypatch.setattr(_retries, "_FIRST_OVERDUE_SECONDS", first)
