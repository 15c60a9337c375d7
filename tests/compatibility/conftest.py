import subprocess
import tarfile
from io import BytesIO
from pathlib import Path

import pytest

RELEASED_COMMIT = "87027ee"


@pytest.fixture(autouse=True)
def no_patience():
    """Settings are compared with a release's, so none is set for all tests here."""


@pytest.fixture(scope="session")
def released_code(tmp_path_factory):
    """A folder in which `import millpond` gives release 0.1.0, without its engine."""
    packages = ["cache", "fs", "tensor_io", "cli"]
    command = ["git", "archive", "--prefix=millpond/", RELEASED_COMMIT, *packages]
    found = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    if found.returncode:
        pytest.skip("needs the repository's history")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=BytesIO(found.stdout)) as archive:
        archive.extractall(folder, filter="data")
    (folder / "millpond/__init__.py").touch()
    return folder
