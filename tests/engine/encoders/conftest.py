import functools
import shutil

import pytest

from tests.engine.encoders.tiny import save_bare_encoder, save_encoder


@pytest.fixture(scope="session")
def bare(tmp_path_factory):
    """`bare(family)` is a folder from transformers. Tests share it, so it is not to be changed."""
    return functools.cache(
        lambda family="bert": save_bare_encoder(tmp_path_factory.mktemp(family), family)
    )


@pytest.fixture(scope="session")
def saved(bare, tmp_path_factory):
    """The same, from sentence-transformers."""
    return functools.cache(
        lambda family="bert": save_encoder(tmp_path_factory.mktemp(family), bare(family))
    )


@pytest.fixture
def copied(saved, tmp_path):
    return lambda family="bert": shutil.copytree(saved(family), tmp_path / "model")
