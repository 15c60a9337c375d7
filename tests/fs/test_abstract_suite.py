"""fsspec's own conformance tests."""

import uuid

import fsspec
import pytest
from fsspec.tests import abstract

from millpond.fs import CachedFileSystem


class Suite(
    abstract.AbstractCopyTests,
    abstract.AbstractGetTests,
    abstract.AbstractOpenTests,
    abstract.AbstractPipeTests,
    abstract.AbstractPutTests,
    abstract.AbstractFixtures,
):
    pass


class TestLocal(Suite):
    @pytest.fixture
    def fs(self):
        return CachedFileSystem(fsspec.filesystem("file", auto_mkdir=True))

    @pytest.fixture
    def fs_path(self, tmp_path_factory):
        return str(tmp_path_factory.mktemp("store"))


class TestMemory(Suite):
    @pytest.fixture
    def fs(self):
        return CachedFileSystem(target_protocol="memory")

    @pytest.fixture
    def fs_path(self):
        return f"/{uuid.uuid4().hex}"


class TestSeaweedFS(
    abstract.AbstractGetTests,
    abstract.AbstractOpenTests,
    abstract.AbstractPipeTests,
    abstract.AbstractFixtures,
):
    """Without the copy and put cases, which bare s3fs fails too: emptied folders linger here."""

    @pytest.fixture(scope="class")
    @classmethod
    def fs(cls, seaweedfs, tmp_path_factory):
        folder = tmp_path_factory.mktemp("cache")
        return CachedFileSystem(target_protocol="s3", target_options=seaweedfs, cache_dir=folder)

    @pytest.fixture
    def fs_path(self):
        return f"bucket/{uuid.uuid4().hex}"

    @pytest.fixture
    def supports_empty_directories(self):
        return False
