"""The rules of the repository's layout. `python -m tests.layout [WORD]` prints what breaks them."""

import ast
import subprocess
import sys
from collections import Counter
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

import networkx

ROOT = Path(__file__).parent.parent
LAYERS = ["cache", "fs", "tensor_io", "engine", "cli"]
# Tests compare us with these, which would prove nothing if we called them.
REFERENCES = {"transformers", "safetensors", "peft", "tensorflow", "webdataset", "gguf"}
# Members of named tuples and of fsspec's filesystems, which one of our names may happen to match.
FOREIGN_MEMBERS = {"_asdict", "_fields", "_make", "_replace", "_pid"}
# fsspec's config is one source of settings. No other part of the cache may know of fsspec.
FSSPEC_CONFIG_IMPORT = ("millpond.cache._settings._sources", "fsspec.config")
MAX_FOLDER_FILES = 20
MAX_CIRCLE_MODULES = 5


class Import(NamedTuple):
    place: str  # path:line
    module: str  # in full, as in "millpond.cache._disk"
    name: str | None  # None if the module itself is imported
    is_relative: bool


class Module:
    def __init__(self, root, path):
        self.path, self.is_package = path, path.name == "__init__.py"
        self.layer, self.package = path.parts[0], ".".join(["millpond", *path.parent.parts])
        self.name = self.package if self.is_package else f"{self.package}.{path.stem}"
        self.tree = ast.parse((root / path).read_text())
        self.nodes = list(ast.walk(self.tree))

    def exports(self):
        for node in self.tree.body:
            match node:
                case ast.Assign([ast.Name("__all__")]) | ast.AnnAssign(ast.Name("__all__")):
                    return ast.literal_eval(node.value)
        return []


class Repository:
    """The files that git tracks or would add, and the layers' modules among them."""

    def __init__(self, root):
        command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        names = subprocess.check_output(command, cwd=root, text=True).split("\0")
        self.files = sorted({Path(name) for name in names if (root / name).is_file()})
        sources = (it for it in self.files if it.parts[0] in LAYERS and it.suffix == ".py")
        self.modules = {it.name: it for it in (Module(root, path) for path in sources)}

    def imports(self, module):
        """All of them: in functions, for type checkers, and by `import_module` of a literal."""
        for node in module.nodes:
            match node:
                case ast.Import():
                    found = [(alias.name, None) for alias in node.names]
                case ast.ImportFrom():
                    source = "." * node.level + (node.module or "")
                    found = [(source, alias.name) for alias in node.names]
                case ast.Call(
                    ast.Name("import_module") | ast.Attribute(attr="import_module"),
                    [ast.Constant(source), *_],
                ):
                    found = [(source, None)]
                case _:
                    continue
            for source, name in found:
                target = resolve_name(source, module.package)
                if f"{target}.{name}" in self.modules:
                    target, name = f"{target}.{name}", None
                yield Import(f"{module.path}:{node.lineno}", target, name, source.startswith("."))


def _layer_of(name):
    return name.split(".")[1] if name.startswith("millpond.") else None


def _is_private(name):
    return name.startswith("_") and not name.endswith("__")


def wrong_directions(repository):
    for module in repository.modules.values():
        later = LAYERS[LAYERS.index(module.layer) + 1 :]
        for found in repository.imports(module):
            top = found.module.partition(".")[0]
            if top == "millpond" and not found.is_relative:
                yield f"{found.place}: imports {found.module} by its full name; make it relative"
            if _layer_of(found.module) in later:
                yield f"{found.place}: imports {found.module}, of a later layer"
            if (module.name, found.module) == FSSPEC_CONFIG_IMPORT:
                continue
            if top in REFERENCES or (top, module.layer) == ("fsspec", "cache"):
                yield f"{found.place}: imports {top}, which {module.layer} must do without"


def imports_past_an_interface(repository):
    for module in repository.modules.values():
        for found in repository.imports(module):
            if _layer_of(found.module) in (None, module.layer):
                continue
            if not (target := repository.modules.get(found.module)):
                yield f"{found.place}: imports {found.module}, which does not exist"
            elif not target.is_package and any(map(_is_private, target.name.split("."))):
                yield f"{found.place}: imports the file {target.path}; import its package"
            elif found.name and _is_private(found.name):
                yield f"{found.place}: imports the private name {found.name} of {target.name}"
            elif found.name and found.name not in target.exports():
                yield f"{found.place}: imports {found.name}, not in __all__ of {target.name}"


def _defined_names(module):
    for node in module.nodes:
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                yield name
            case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                yield name
        if isinstance(node, ast.Module | ast.ClassDef):
            for statement in node.body:
                if isinstance(statement, ast.Assign | ast.AnnAssign):
                    names = (it for it in ast.walk(statement) if isinstance(it, ast.Name))
                    yield from (it.id for it in names if isinstance(it.ctx, ast.Store))


def private_members_of_other_layers(repository):
    owners = {}
    for module in repository.modules.values():
        for name in filter(_is_private, set(_defined_names(module)) - FOREIGN_MEMBERS):
            owners.setdefault(name, set()).add(module.layer)
    for module in repository.modules.values():
        for node in module.nodes:
            match node:
                case ast.Attribute(attr=name) | ast.Call(
                    ast.Name("getattr" | "setattr" | "hasattr"), [_, ast.Constant(name), *_]
                ) if name in owners and module.layer not in owners[name]:
                    layers = " and ".join(sorted(owners[name]))
                    yield f"{module.path}:{node.lineno}: touches {name}, private to {layers}"


def crowded_folders(repository):
    for folder, count in Counter(path.parent for path in repository.files).items():
        if count > MAX_FOLDER_FILES:
            yield f"{folder}/: has {count} files; divide it by job into {MAX_FOLDER_FILES} or fewer"


def large_circles(repository):
    graph = networkx.DiGraph(
        (module.name, found.module)
        for module in repository.modules.values()
        for found in repository.imports(module)
    )
    for circle in networkx.strongly_connected_components(graph):
        if len(circle) > MAX_CIRCLE_MODULES:
            paths = sorted(str(repository.modules[name].path) for name in circle)
            yield f"an import circle of {len(circle)} modules: {', '.join(paths)}"


def unexplained_packages(repository):
    for package in sorted({module.package for module in repository.modules.values()}):
        if not ((module := repository.modules.get(package)) and ast.get_docstring(module.tree)):
            folder = package.removeprefix("millpond.").replace(".", "/")
            yield f"{folder}/: needs an __init__.py whose docstring says what its job is"


CHECKS = [
    wrong_directions,
    imports_past_an_interface,
    private_members_of_other_layers,
    crowded_folders,
    large_circles,
    unexplained_packages,
]


def violations(root, checks=CHECKS):
    repository = Repository(root)
    return list(dict.fromkeys(line for check in checks for line in check(repository)))


if __name__ == "__main__":
    lines = [line for line in violations(ROOT) if all(word in line for word in sys.argv[1:])]
    print(*lines, f"{len(lines)} violations", sep="\n")
    sys.exit(bool(lines))
