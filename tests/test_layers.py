import subprocess

import pytest

from tests import layout

SOUND = {
    "cache/__init__.py": '"""Blocks."""\nfrom ._disk import Disk\n__all__ = ["Disk"]',
    "cache/metrics.py": '__all__ = ["collect"]',
    "cache/_disk/__init__.py": '"""Files."""\nfrom ._tier import *\n__all__ = ["Disk", "_odd"]',
    "cache/_disk/_tier.py": (
        "class Disk:\n _limit = 1\n def _evict(self): self._book = 1\n def _replace(): ..."
    ),
    "cache/_settings/__init__.py": '"""Settings."""',
    "cache/_settings/_sources.py": "import fsspec.config",
    "fs/__init__.py": '"""Files."""',
    "fs/_file.py": (
        "from ..cache import Disk, metrics\nfrom ..cache._disk import Disk\n"
        "from ..cache.metrics import collect\nimport fsspec\n"
        "class File:\n def _evict(self): self._evict(); self.entry._replace()"
    ),
}


def circle(length, closing="from . import _m0"):
    links = {f"fs/_m{n}.py": f"from ._m{n + 1} import x" for n in range(length - 1)}
    return links | {f"fs/_m{length - 1}.py": closing}


def files(folder, count):
    return {f"{folder}/{n}.txt": "" for n in range(count)}


def violations(root, changes):
    subprocess.run(["git", "init", "--quiet", root], check=True)
    for name, text in (SOUND | changes).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return layout.violations(root)


def test_a_tree_at_the_limits_passes(tmp_path):
    ignored = files("build", 21) | {".gitignore": "build/"}
    assert violations(tmp_path, circle(5) | files("docs", 20) | ignored) == []


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"cache/_x.py": "from .. import fs"}, "of a later layer"),
        ({"cache/_x.py": "import fsspec.utils"}, "imports fsspec"),
        ({"cache/_x.py": "import fsspec.config"}, "imports fsspec"),
        ({"cache/_settings/_sources.py": "import fsspec.core"}, "imports fsspec"),
        ({"fs/_x.py": "from safetensors import safe_open"}, "imports safetensors"),
        ({"fs/_x.py": "from millpond.cache import Disk"}, "make it relative"),
        ({"fs/_x.py": "from ..cache._disk._tier import Disk"}, "imports the file"),
        ({"fs/_x.py": "def f():\n from ..cache._disk import _tier"}, "imports the file"),
        ({"fs/_x.py": "import_module('..cache._disk._tier', __package__)"}, "imports the file"),
        ({"fs/_x.py": "from ..cache._gone import Disk"}, "does not exist"),
        ({"fs/_x.py": "from ..cache._disk import _odd"}, "the private name _odd"),
        ({"fs/_x.py": "from ..cache._disk import Book"}, "Book, not in __all__"),
        ({"fs/_x.py": "from ..cache.metrics import math"}, "math, not in __all__"),
        ({"fs/_x.py": "disk._book"}, "touches _book"),
        ({"fs/_x.py": "disk._limit = 2"}, "touches _limit"),
        ({"fs/_x.py": "getattr(disk, '_book')"}, "touches _book"),
        (files("tests/deep", 21), "tests/deep/: has 21 files"),
        (circle(6), "circle of 6"),
        (circle(6, "def f():\n from ._m0 import x"), "circle of 6"),
        (circle(6, "if TYPE_CHECKING:\n from ._m0 import X"), "circle of 6"),
        (
            circle(5, "from . import x") | {"fs/__init__.py": '"""Files."""\nfrom ._m0 import x'},
            "circle of 6",
        ),
        ({"fs/__init__.py": ""}, "fs/: needs an __init__.py"),
        ({"fs/_stores/_s3.py": ""}, "fs/_stores/: needs an __init__.py"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_fault_is_found(tmp_path, changes, complaint):
    (found,) = violations(tmp_path, changes)
    assert complaint in found


def test_the_repository_keeps_every_rule():
    assert layout.violations(layout.ROOT) == []
