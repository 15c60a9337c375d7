"""The examples under docs/sharing run as written, moved to a free port and a scratch folder."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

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
        self.environment |= {"HF_HUB_DISABLE_UPDATE_CHECK": "1", "XDG_CACHE_HOME": f"{folder}/home"}

    def blocks(self, page, heading=""):
        """(language, text) in page order, from the page or from one of its sections."""
        text = (PAGES / page).read_text()
        text = text.split(f"\n## {heading}\n")[1].split("\n## ")[0] if heading else text
        text = text.replace("//node-cache:", "//127.0.0.1:")
        text = text.replace("7663", str(self.port)).replace("0.0.0.0", "127.0.0.1")
        return FENCE.findall(re.sub(r"(?<![\w.])/(etc|var|mnt|srv)/", rf"{self.folder}/\1/", text))

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def run(self, blocks):
        """As one script, which waits for each server that it starts. Returns what it printed."""
        script = PRELUDE
        for language, text in blocks:
            if language == "python":
                script += f"python - <<'END'\n{text}END\n"
            elif language == "sh":
                script += re.sub(r"(?m) &$", " >/dev/null 2>server.log & ready server.log", text)
        variables = os.environ | self.environment
        del variables["MILLPOND_CACHE_DIR"]  # the examples name their own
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


def test_a_shared_box(scene, origin):
    (_, settings), (_, unit), admin, user = scene.blocks("deployment.md", "A shared box")
    scene.write("etc/millpond/config.toml", settings)
    service = dict(line.split("=", 1) for line in unit.splitlines() if "=" in line)
    start = ("sh", f"{service['Environment']} {service['ExecStart']} &\n")
    printed = scene.run([start, admin, user])
    assert "s3://bucket" in printed and printed.endswith(TABLE)
    assert origin.stats()["bytes"] == len(TABLE)  # the proxy served the pinned copy
    assert (scene.folder / "var/cache/millpond").is_dir()


def test_a_kubernetes_node(scene):
    ((_, manifests),) = scene.blocks("deployment.md", "A Kubernetes node")
    daemons, service, pod = yaml.safe_load_all(manifests)
    template = daemons["spec"]["template"]
    (proxy,), (job,) = template["spec"]["containers"], pod["spec"]["containers"]
    assert service["spec"]["selector"] == template["metadata"]["labels"]
    scene.write("etc/node-cache/token", "t0ken")

    def command(container):
        variables = [f"{it['name']}={it.get('value', 't0ken')}" for it in container["env"]]
        return shlex.join(["env", *variables, *container["command"], *container.get("args", [])])

    probe = "curl -fsS http://127.0.0.1:{port}{path}".format(**proxy["readinessProbe"]["httpGet"])
    printed = scene.run([("sh", f"{command(proxy)} &\n{probe}\n{command(job)}\n")])
    assert printed.startswith("ok\n") and printed.endswith(TABLE)
    assert [it.read_text() for it in scene.folder.glob("hf/hub/*/snapshots/*/*")] == ["{}"]


def test_a_fleet_s_second_host_takes_nothing_from_the_store(scene, origin):
    (_, settings), *commands = scene.blocks("deployment.md", "A fleet")
    scene.write("etc/millpond/config.toml", settings)
    for folder in ("srv", "mnt/lustre"):
        (scene.folder / folder).mkdir(parents=True)
    for expected in (len(TABLE), 0):
        origin.reset()
        assert TABLE in scene.run(commands)
        assert origin.stats()["bytes"] == expected
        (scene.folder / "var").rename(scene.folder / f"var-{expected}")
