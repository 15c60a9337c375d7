"""The examples under docs/sharing run as written, moved to a free port and a scratch folder."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gateways.running import CAN_MOUNT
from tests.support.servers import free_ports

PAGES = Path(__file__).parents[2] / "docs" / "sharing"
FENCE = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
TABLE = "name,score\na,1\nb,2\n"
PRELUDE = """
set -eo pipefail
trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
ready() { for _ in $(seq 3000); do grep -qE 'serving|is mounted' "$1" && return; sleep 0.02; done; cat "$1" >&2; false; }
"""  # noqa: E501


class Scene:
    """A store, a Hub and a folder that stands for the root of a host."""

    def __init__(self, folder, origin, hub):
        self.folder, (self.port,) = folder, free_ports(1)
        origin.put("data/table.csv", TABLE.encode())
        hub.commit("team/model", {"config.json": b"{}"})
        (programs := folder / "bin").mkdir()
        (programs / "millpond").write_text(f'#!/bin/sh\nexec {sys.executable} -m millpond.cli "$@"')
        (programs / "millpond").chmod(0o755)
        path = f"{programs}:{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.environment = {"PATH": path, "HF_ENDPOINT": hub.endpoint, "HF_HOME": f"{folder}/hf"}
        self.environment["HF_HUB_DISABLE_UPDATE_CHECK"] = "1"

    def blocks(self, page, heading=""):
        """(language, text) in page order, from the page or from one of its sections."""
        text = (PAGES / page).read_text()
        text = text.split(f"\n## {heading}\n")[1].split("\n## ")[0] if heading else text
        text = text.replace("7663", str(self.port)).replace("0.0.0.0", "127.0.0.1")
        return FENCE.findall(re.sub(r"(?<![\w.])/(etc|var|mnt|srv)/", rf"{self.folder}/\1/", text))

    def run(self, blocks, **environment):
        """As one script, which waits for each server that it starts. Returns what it printed."""
        script = PRELUDE
        for language, text in blocks:
            if language == "python":
                script += f"python - <<'END'\n{text}END\n"
            elif language == "sh":
                script += re.sub(r"(?m) &$", " >/dev/null 2>server.log & ready server.log", text)
        variables = os.environ | self.environment | environment
        done = subprocess.run(
            ["bash", "-c", script], cwd=self.folder, env=variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout


@pytest.fixture
def scene(tmp_path, origin, hub):
    if not (shutil.which("curl") and shutil.which("s5cmd")):
        pytest.skip("needs curl and s5cmd; see .ci/install-servers")
    return Scene(tmp_path, origin, hub)


def test_the_proxy_s_page(scene):
    assert repr(TABLE.encode()) in scene.run(scene.blocks("proxy.md"))
    for copy in ("table.csv", "copy/table.csv"):
        assert (scene.folder / copy).read_text() == TABLE
    assert [it.read_text() for it in scene.folder.glob("hf/hub/*/snapshots/*/*")] == ["{}"]


@pytest.mark.skipif(not CAN_MOUNT, reason="needs fusermount3 and /dev/fuse")
def test_the_mount_s_page(scene):
    assert scene.run(scene.blocks("mount.md")) == "name,score\n"
