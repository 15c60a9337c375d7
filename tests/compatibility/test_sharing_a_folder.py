"""A process of release 0.1.0 and one of today's code may use one cache folder together."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from millpond.fs import local_path, release_path
from tests.support.commands import run_command
from tests.support.reading import cached, contents, noise

FILES = {"config.json": b"{}", "sub/weights": noise(500_000)}


@pytest.fixture
def released(released_code):
    def run(*arguments):
        command = [sys.executable, "-m", "millpond.cli", *arguments, "--json"]
        return json.loads(subprocess.check_output(command, cwd=released_code))

    assert subprocess.run(
        [sys.executable, "-m", "millpond.cli", "pin", "--help"],
        cwd=released_code,
        capture_output=True,
    ).returncode
    return run


@pytest.fixture
def url(origin):
    for name, data in FILES.items():
        origin.put(f"m/{name}", data)
    return origin.s3("m")


def test_the_release_counts_and_spares_a_pin_until_it_is_ended(released, url, origin):
    path = json.loads(run_command("pin", url, "--json"))["path"]
    assert released("cache", "verify")["damaged"] == 0
    released("cache", "clear")
    assert 500_000 < released("cache", "stats")["disk_bytes"] < 600_000
    assert contents(path) == FILES
    assert cached("s3", offline=True).cat(f"{url}/sub/weights") == FILES["sub/weights"]
    run_command("unpin", url)
    assert released("cache", "clear")["in_use"] == 0


def test_a_path_in_use_survives_the_release_and_is_counted_again(released, url, origin):
    path = local_path(url)
    released("cache", "clear")
    origin.reset()
    assert (local_path(url), contents(path), origin.stats()["bytes"]) == (path, FILES, 0)
    assert 500_000 < cached("s3").stats().disk_bytes < 600_000


def test_the_releases_copy_is_taken_over_and_its_lease_can_be_ended(released, url, origin):
    (old,) = released("fetch", url, "--print-path", "--lease", "30d")["paths"]
    origin.reset()
    path = local_path(url)
    assert (Path(path).name, os.path.samefile(path, old)) == ("m", True)
    assert 500_000 < cached("s3").stats().disk_bytes < 600_000  # its blocks are gone
    assert cached("s3").cat(f"{url}/sub/weights") == FILES["sub/weights"]
    assert origin.stats()["bytes"] == 0
    release_path(path)
    run_command("cache", "clear")
    assert contents(old) == FILES
    run_command("unpin", url), run_command("cache", "clear")
    assert not os.path.exists(old)
