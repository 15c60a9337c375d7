import pytest


@pytest.fixture(autouse=True)
def no_patience():
    """Settings are compared with a release's, so none is set for all tests here."""
