"""Where things lived in earlier releases, whose pickles and `to_json()` name them by module."""

import sys
from types import ModuleType

from ._fsspec import (
    S3,
    Abfs,
    Az,
    CachedFileSystem,
    Gcs,
    Gs,
    Hf,
    Http,
    Https,
    Snapshot,
    filesystem_over,
)
from ._objects import Catalog, Chosen, Selection
from ._stores import ObjectInfo, Target

_FORMER_MODULES = {
    "fs._backends": {},
    "fs._backends._base": {"Target": Target},
    "fs._catalog": {"Catalog": Catalog},
    "fs._entries": {"Entry": ObjectInfo},
    "fs._filesystem": {"CachedFileSystem": CachedFileSystem, "filesystem_over": filesystem_over},
    "fs._schemes": {it.__name__: it for it in (S3, Gs, Gcs, Az, Abfs, Hf, Http, Https)},
    "fs._selection": {"Chosen": Chosen, "Selection": Selection},
    "fs._snapshot": {"Snapshot": Snapshot},
}


def register_former_modules() -> None:
    for name, contents in _FORMER_MODULES.items():
        module = sys.modules.setdefault(f"millpond.{name}", ModuleType(f"millpond.{name}"))
        vars(module).update(contents)
