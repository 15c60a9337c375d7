import pytest

from tests.support.store import serve
from tests.support.tiny_models import save_tiny_model
from tests.support.web import Hub, Site, running


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """An origin that a module's tests share, each under names of its own."""
    with serve(tmp_path_factory.mktemp("origin")) as store:
        yield store


@pytest.fixture(scope="module")
def hub():
    with running(Site()) as storage, running(Hub(storage)) as hub:
        yield hub


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny") / "model", max_shard_size="100KB")
