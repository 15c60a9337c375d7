"""The examples in the README and docs run as written."""

import io
import json
import re
import shlex
import subprocess
import sys
import tarfile
from pathlib import Path
from shutil import copytree

import pytest

from tests.engine.encoders.tiny import save_bare_encoder
from tests.support.gguf_files import write_gguf
from tests.support.store import serve
from tests.support.tiny_models import save_tiny_model

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# These start servers, so tests/gateways/ runs their examples.
SERVING = {"proxy.md", "mount.md", "deployment.md"}
FENCE = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"((?:\w+=\S+ )*)millpond (.*)")


def examples(page, *, hub):
    """(kind, text) in page order. Consecutive Python blocks are one program."""
    found = []
    for language, text in FENCE.findall(page.read_text()):
        if language == "sh":
            lines = text.replace("\\\n", " ").splitlines()
            found += [("sh", line) for line in lines if COMMAND.match(line)]
        elif language in ("python", "toml"):
            found.append((language, text))
    return [(kind, text) for kind, text in found if ("hf://" in text) == hub]


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    bucket = tmp_path_factory.mktemp("samples")
    save_tiny_model(bucket / "model")
    write_gguf(bucket / "model.gguf", bucket / "model", "F16")
    save_bare_encoder(bucket / "encoder")
    (bucket / "data").mkdir()
    for shard in range(4):
        with tarfile.open(bucket / "data" / f"train-{shard:03}.tar", "w") as archive:
            for number in range(shard * 32, shard * 32 + 32):
                for field, data in (("txt", b"sample %d" % number), ("cls", b"%d" % (number % 3))):
                    member = tarfile.TarInfo(f"{number:05}.{field}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
    chats = (
        [{"role": "user", "content": f"{n} plus 1?"}, {"role": "assistant", "content": f"{n + 1}"}]
        for n in range(32)
    )
    (bucket / "chats.jsonl").write_text(
        "".join(json.dumps({"messages": it}) + "\n" for it in chats)
    )
    (bucket / "table.csv").write_text("name,score\na,1\nb,2\n")
    (bucket / "large.bin").write_bytes(bytes(2**23))
    return bucket


def run_page(steps, folder):
    """One program, so that blocks share their names and commands see the files that they made."""
    lines = ["import subprocess", "from millpond.cache import CacheConfig as _Config"]
    for kind, text in steps:
        if kind == "python":
            lines.append(text)
        elif kind == "toml":
            lines.append(f"open('example.toml', 'w').write({text!r}); _Config.load('example.toml')")
        else:
            variables, arguments = COMMAND.match(text).groups()
            command = ["env", *variables.split(), sys.executable, "-m", "millpond.cli"]
            command += shlex.split(arguments, comments=True)
            lines.append(f"subprocess.run({command!r}, check=True)")
    (folder / "page.py").write_text("\n".join(lines))
    done = subprocess.run([sys.executable, "page.py"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def cases():
    for page in PAGES:
        for hub in (False, True):
            if page.name not in SERVING and (steps := examples(page, hub=hub)):
                marks = [pytest.mark.hub] * hub
                yield pytest.param(steps, id=page.name + "-hub" * hub, marks=marks)


@pytest.mark.parametrize("steps", list(cases()))
def test_the_examples_run(steps, samples, tmp_path, monkeypatch):
    copytree(samples, tmp_path / "bucket")
    with serve(tmp_path) as store:
        monkeypatch.setenv("AWS_ENDPOINT_URL", store.endpoint)
        run_page(steps, tmp_path)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def exists(file, heading):
        target = page.parent / file if file else page
        return target.exists() and (not heading or heading in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text()))
    assert [link for link in links if not exists(*link)] == []
