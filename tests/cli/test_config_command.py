import json
import os
import re
import tomllib
from pathlib import Path

import pytest

from millpond.cache import CacheConfig
from millpond.cache._settings import PLAIN_NAMES, update_settings
from tests.support.commands import run_command

FILE = Path("millpond.toml")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_show_gives_each_value_with_its_origin(project, millpond):
    FILE.write_text('disk_bytes = "1.5g"\n[prefix."s3://a/"]\nmax_staleness = "inf"')
    variables = os.environ | {"MILLPOND_OFFLINE": "yes", "FSSPEC_MILLPOND_BLOCK_SIZE": "1MiB"}
    found = json.loads(millpond("config", "show", "--json", env=variables).stdout)
    assert found["disk_bytes"] == {"value": 15 * 10**8, "origin": str(project / FILE)}
    assert found["offline"] == {"value": True, "origin": "MILLPOND_OFFLINE"}
    assert found["block_size"] == {"value": 2**20, "origin": "fsspec's config"}
    assert found["concurrency"] == {"value": 32, "origin": "default"}
    assert found["prefix"]["s3://a/"]["max_staleness"]["value"] == "inf"


def test_show_applies_the_prefixes_of_a_url():
    FILE.write_text('[prefix."s3://a/"]\nmax_staleness = "90m"')
    assert re.search(r'max_staleness +90m .*"s3://a/"', run_command("config", "show", "s3://a/b"))
    assert re.search(r"max_staleness +1m +default", run_command("config", "show", "s3://b/b"))


def test_a_bad_file_is_one_line(millpond):
    FILE.write_text("concurency = 3")
    done = millpond("config", "show")
    assert done.returncode == 1
    assert re.fullmatch(r"millpond: .*millpond.toml.*did you mean concurrency\?\n", done.stderr)


@pytest.mark.parametrize("name", ["millpond.toml", "pyproject.toml"])
def test_init_changes_nothing_until_a_line_is_uncommented(name):
    defaults = CacheConfig.load()
    run_command("config", "init", name)
    assert CacheConfig.load() == defaults
    text = re.sub(r"(?m)^# (\w+ = |\[)", r"\1", Path(name).read_text())
    Path(name).write_text(text)
    assert all(f"\n{setting} = " in text for setting in PLAIN_NAMES)
    config = CacheConfig.load()
    assert (config.disk_bytes, config.max_staleness) == (defaults.disk_bytes, 60)
    assert list(config.prefix) == ["s3://bucket/releases/"]


def test_init_replaces_a_file_only_if_forced_and_a_pyproject_never():
    FILE.write_text("offline = true")
    with pytest.raises(FileExistsError, match="--force"):
        run_command("config", "init")
    assert FILE.read_text() == "offline = true"
    run_command("config", "init", "--force")
    assert not CacheConfig.load().offline

    Path("pyproject.toml").write_text('[project]\nname = "mine"')
    run_command("config", "init", "pyproject.toml", "--force")
    assert Path("pyproject.toml").read_text().startswith('[project]\nname = "mine"\n\n[tool.mill')
    with pytest.raises(FileExistsError, match="already has"):
        run_command("config", "init", "pyproject.toml", "--force")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_an_update_changes_only_its_own_lines(encoding, newline):
    def saved(settings):
        text = f'# café\n{settings}\n\n# Frozen\n[prefix."s3://a/"]\nblock_size = 1\n'
        return text.replace("\n", newline).encode(encoding)

    FILE.write_bytes(saved("disk_bytes = 1   # why\noffline = true"))
    update_settings(FILE, {"disk_bytes": 2 * 10**9, "block_size": 2**16})
    expected = 'disk_bytes = "2GB"   # why\noffline = true\nblock_size = "64KiB"'
    assert FILE.read_bytes() == saved(expected)


def test_an_update_of_the_starter_goes_beside_the_setting_that_it_explains():
    run_command("config", "init")
    update_settings(FILE, {"block_size": 2**16})
    assert '# block_size = "4MiB"\nblock_size = "64KiB"\n' in FILE.read_text()


@pytest.mark.parametrize(
    "rest",
    [
        "",
        "[tool.ruff]\nconcurrency = 1\n",
        "[tool.millpond]\nBlock-Size = 1\n[tool.ruff]\n",
        "[tool]\nmillpond.offline = true\n",
        "[tool]\nmillpond = { offline = true }\n",
        '[tool.millpond.prefix."s3://a/"]\nblock_size = 1\n[other]\n[tool.ruff]\n',
    ],
)
def test_an_update_finds_its_table_in_a_pyproject(rest):
    file = Path("pyproject.toml")
    file.write_text(f'[project] # mine\nname = "a"\n{rest}')
    before = tomllib.loads(file.read_text()).get("tool", {}).get("ruff"), CacheConfig.load().prefix
    update_settings(file, {"block_size": 2**16, "concurrency": 8})
    config = CacheConfig.load()
    assert (config.block_size, config.concurrency) == (2**16, 8)
    assert (tomllib.loads(file.read_text())["tool"].get("ruff"), config.prefix) == before
    assert file.read_text().startswith('[project] # mine\nname = "a"\n')


def test_an_update_keeps_links_and_permissions():
    Path("real.toml").touch(0o640)
    FILE.symlink_to("real.toml")
    assert update_settings(FILE, {"concurrency": 8}) == ["concurrency"]
    assert update_settings(FILE, {"concurrency": 8}) == []
    assert FILE.is_symlink()
    assert (FILE.read_text(), FILE.stat().st_mode & 0o777) == ("concurrency = 8\n", 0o640)
