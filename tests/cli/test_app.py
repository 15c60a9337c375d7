import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"
BUGGY = """
import json
from millpond.cli import main
json.dumps = lambda value: 1 / 0
main()
"""


def test_version_is_the_project_s(millpond):
    version = tomllib.loads(PYPROJECT.read_text())["project"]["version"]
    done = millpond("--version")
    assert (done.returncode, done.stdout) == (0, f"millpond {version}\n")


def test_help_imports_no_other_layer_and_no_metadata():
    command = [sys.executable, "-X", "importtime", "-m", "millpond.cli", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"millpond.cache", "millpond.tensor_io", "importlib.metadata", "numpy"}


@pytest.mark.parametrize(
    ("switch", "variable", "is_shown"),
    [([], "", False), ([], "0", False), ([], "1", True), (["--traceback"], "", True)],
)
def test_traceback_comes_before_the_one_line_when_asked_for(
    millpond, tmp_path, monkeypatch, switch, variable, is_shown
):
    monkeypatch.setenv("MILLPOND_TRACEBACK", variable)
    done = millpond(*switch, "inspect", tmp_path / "absent\x1b[31m")
    *before, last = done.stderr.splitlines()
    assert done.returncode == 1
    assert last.startswith("millpond: ") and "absent" in last and "bug" not in last
    assert ("Traceback (most recent call last):" in before) == bool(before) == is_shown
    assert "\x1b" not in done.stderr
    assert "did you mean" not in done.stderr  # as for a misspelt MILLPOND_TRACE


def test_a_bug_is_called_one_and_always_has_its_traceback():
    command = [sys.executable, "-c", BUGGY, "cache", "verify", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    first, *_, last = done.stderr.splitlines()
    assert (done.returncode, first) == (1, "Traceback (most recent call last):")
    assert last.startswith("millpond: internal error (ZeroDivisionError: division by zero). ")
    assert "bug in millpond" in last
