import functools
import json
import shutil

import pytest
from typer.testing import CliRunner

from millpond.cli._app import build_app
from tests.support.tiny_models import save_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family)` is a saved model's folder, shared between tests and so not to be changed."""
    return functools.cache(
        lambda family="llama": save_tiny_model(tmp_path_factory.mktemp(family), family)
    )


@pytest.fixture
def edited(tiny, tmp_path):
    """A copy of a tiny model, with keys of one of its JSON files replaced."""

    def edit(family="llama", file="config.json", **changes):
        folder = shutil.copytree(tiny(family), tmp_path / "edited", dirs_exist_ok=True)
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
        return folder

    return edit


@pytest.fixture
def command():
    """Runs a command in this process, and returns what it printed. Failures are raised."""

    def run(*arguments):
        result = CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return run
