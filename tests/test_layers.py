import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = ["cache", "fs", "tensor_io", "engine", "cli"]
REFERENCES = {"transformers", "safetensors", "peft", "tensorflow", "webdataset", "gguf"}


def imported_by(path):
    """The first name of each import, with ours as "millpond.LAYER"."""
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.split(".")[0]
        elif isinstance(node, ast.ImportFrom):
            base = [*package[: len(package) + 1 - node.level], *(node.module or "").split(".")]
            yield from (f"millpond.{base[0] or alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_are_relative_and_point_only_at_earlier_layers(layer):
    forbidden = {f"millpond.{later}" for later in LAYERS[LAYERS.index(layer) + 1 :]}
    forbidden |= REFERENCES | {"millpond"} | ({"fsspec"} if layer == "cache" else set())
    found = {
        (path.name, name) for path in (ROOT / layer).rglob("*.py") for name in imported_by(path)
    }
    assert found
    assert not {(file, name) for file, name in found if name in forbidden}
