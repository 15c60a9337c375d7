from contextlib import ExitStack

import pytest

from tests.fs.stores.mocks import S3, Azure, Gcs, HubBucket, HubRepository
from tests.support.web import Site, running

KINDS = {"s3": S3, "gcs": Gcs, "azure": Azure, "hub": HubRepository, "hub bucket": HubBucket}


@pytest.fixture
def start():
    """Starts a mock by the name of its kind, with TLS if it is given a server's context."""
    with ExitStack() as stack:

        def start(kind, tls=None):
            storage = [stack.enter_context(running(Site(), tls))] if kind == "hub" else []
            return stack.enter_context(running(KINDS[kind](*storage), tls))

        yield start


@pytest.fixture(params=KINDS)
def store(request, start):
    return start(request.param)


@pytest.fixture(params=["s3", "gcs", "azure"])
def bucket(request, start):
    return start(request.param)


@pytest.fixture
def s3(start):
    return start("s3")
