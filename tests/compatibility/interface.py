"""Lists what programs may rely on, and compares a release's list with today's code.

    python -m tests.compatibility.interface > tests/compatibility/releases/VERSION/interface.txt

A line is `KIND NAME`, or `KIND NAME = DETAIL`. Things are named as a program reaches them, so the
list says nothing about private modules. `f()` stands for whatever `f` returns.
"""

import dataclasses
import importlib
import inspect
import os
import pkgutil
import re
import tempfile
import tomllib
from inspect import Parameter
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np
import typer

import millpond.cache
from millpond.cache import CacheConfig
from millpond.cli._app import build_app
from tests.compatibility.scene import RELEASES

ROOT = Path(millpond.cache.__file__).resolve().parent.parent
MODULES = [
    "cache",
    "cache.metrics",
    "fs",
    "tensor_io",
    "tensor_io.datasets",
    "tensor_io.pytorch",
    "engine",
]
MODULES += ["engine.models", "cli"]
_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
_OTHERS = """eq ne lt le gt ge neg pos abs invert bool int float complex index len iter next
    reversed contains getitem setitem delitem call enter exit array array_ufunc array_function
    dlpack dlpack_device fspath getitems"""
_OPERATORS = {f"__{side}{name}__" for name in _BINARY for side in ("", "r", "i")}
_OPERATORS |= {f"__{name}__" for name in _OTHERS.split()}
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def describe(*, recording=False):
    """{"KIND NAME": detail}. A record leaves out what other libraries define, and what no doc names
    among objects' own attributes and the environment's variables."""
    docs = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
    code = "".join(re.findall(r"```.*?```|`[^`]+`", docs, re.DOTALL))
    documented = set(re.findall(r"\w+", code)) if recording else None
    with tempfile.TemporaryDirectory() as scratch:
        config = CacheConfig(cache_dir=Path(scratch, "cache"))
        return {
            **_settings(),
            **_variables(documented),
            **_metrics(config),
            **_packaging(),
            **dict(_commands(typer.main.get_command(build_app()), "millpond")),
            **_python(_examples(Path(scratch), config), documented),
        }


def to_text(interface):
    return "".join(f"{key} = {it}\n" if it else f"{key}\n" for key, it in interface.items())


def from_text(text):
    return dict(line.partition(" = ")[::2] for line in text.splitlines())


def breaks(released, current):
    """A line for each way in which a program written against `released` could fail."""
    found = []
    for key, before in released.items():
        if key not in current:
            found.append(f"{key} is gone")
        elif (
            key.startswith("option ") and before.replace("required", "default None") == current[key]
        ):
            continue  # it may now be left out
        elif not (_accepts if key.startswith("call ") else str.__eq__)(before, current[key]):
            found.append(f"{key} was {before}, and is {current[key]}")
    for key, detail in current.items():
        is_new_input = key not in released and key.startswith(("option ", "argument "))
        command = "command " + re.split(" -| #", key.partition(" ")[2])[0]
        if is_new_input and "required" in detail and command in released:
            found.append(f"{key} is new and required")
    return found


def _accepts(before, after):
    """Whether every call that fits the first signature means the same under the second."""
    old, new = _parameters(before), _parameters(after)
    if {it.kind for it in old} == set(_VARIADIC):  # it passed everything on, and promised nothing
        return True
    by_name, places = {it.name: it for it in new}, [it for it in new if it.kind in _POSITIONAL]
    matched = set()
    for place, was in enumerate(old):
        if was.kind in _VARIADIC:
            now = next((it for it in new if it.kind == was.kind), None)
            if was.kind == Parameter.VAR_POSITIONAL and len(places) != place:
                return False
        elif was.kind in _POSITIONAL:
            now = places[place] if place < len(places) else None
            if was.kind != Parameter.POSITIONAL_ONLY and now is not by_name.get(was.name):
                return False
        else:
            now = by_name.get(was.name)
        if now is None or was.default not in (Parameter.empty, now.default):
            return False
        if now.kind != was.kind and now.kind != Parameter.POSITIONAL_OR_KEYWORD:
            return False
        matched.add(now.name)
    added = (it for it in new if it.name not in matched and it.kind not in _VARIADIC)
    return all(it.default is not Parameter.empty for it in added)


def _parameters(signature):
    function = eval(f"lambda {signature[1:-1]}: 0", {"inf": float("inf")})
    return list(inspect.signature(function).parameters.values())


def signature_of(function, *, bound=False):
    """Without annotations, and with `...` for a default that has no literal."""
    parameters = list(inspect.signature(function).parameters.values())
    if bound and parameters and parameters[0].kind in _POSITIONAL:
        del parameters[0]
    if getattr(function, "__name__", "") in _OPERATORS - {"__call__", "__array__", "__dlpack__"}:
        parameters = [  # Python passes these by position
            it.replace(kind=Parameter.POSITIONAL_ONLY) if it.kind in _POSITIONAL else it
            for it in parameters
        ]
    plain = [
        it.replace(annotation=it.empty, default=it.default if _is_plain(it.default) else ...)
        for it in parameters
    ]
    return str(inspect.Signature(plain)).replace("=Ellipsis", "=...")


def _is_plain(value):
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is Parameter.empty or type(value) in (type(None), bool, int, float, str, bytes)


def _python(examples, documented):
    found, exported = {}, {}
    for module in (importlib.import_module(f"millpond.{name}") for name in MODULES):
        for name in sorted(module.__all__):
            exported[f"{module.__name__}.{name}"] = getattr(module, name)
    public = {}
    for name, value in exported.items():
        if not (inspect.isclass(value) and _is_ours(value)):
            is_function = callable(value) and not inspect.isclass(value)
            found |= {f"call {name}": signature_of(value)} if is_function else {f"value {name}": ""}
        elif value in public:
            found[f"alias {name}"] = public[value]
        else:
            public[value] = name
    for kind, name in public.items():
        found[f"class {name}"] = ""
        if not issubclass(kind, BaseException) and _is_constructed(name, documented):
            found[f"call {name}"] = (
                signature_of(kind.__init__, bound=True)
                if (inspect.isfunction(kind.__init__))
                else signature_of(kind)
            )
        found |= _members(name, kind, examples.pop(name, None), public, documented)
    for name, example in examples.items():
        found |= _members(name, type(example), example, public, documented)
    from millpond.engine import list_ops

    return found | {f"op {name}": "" for name in sorted(list_ops())}


# Programs get these from other calls. Their constructors take private things.
_NOT_CONSTRUCTED = {"Checkpoint", "Dataset", "Loader", "BatchSampler", "Model", "Node", "Symbol"}
_NOT_CONSTRUCTED |= {"Encoder", "Pipeline", "Tokenizer", "Variable"}


def _is_constructed(name, documented):
    return documented is None or name.rpartition(".")[2] not in _NOT_CONSTRUCTED


def _is_ours(kind):
    return kind.__module__.startswith("millpond.")


def _members(name, kind, example, public, documented):
    recording = documented is not None
    owners = [it for it in kind.__mro__[:-1] if _is_ours(it) or not recording]
    bases = {base for it in owners for base in it.__bases__} - {object}
    found = {
        f"base {name} {public.get(base, base.__name__)}": ""
        for base in sorted(bases, key=lambda it: it.__name__)
        if base in public or not (_is_ours(base) or base.__name__ in ("ABC", "Generic"))
    }
    fields = {field for it in owners for field in vars(it).get("__annotations__", ())}
    own = set(getattr(example, "__dict__", ()))
    for member in sorted({member for it in owners for member in vars(it)} | fields | own):
        if member.startswith("_") and member not in _OPERATORS:
            continue
        value = inspect.getattr_static(kind, member, None)
        if isinstance(value, classmethod | staticmethod):
            if kind not in public:  # another constructor, of a class that programs cannot name
                continue
            found[f"call {name}.{member}"] = signature_of(getattr(kind, member))
        elif inspect.isfunction(value) and member not in fields:
            found[f"call {name}.{member}"] = signature_of(value, bound=True)
        elif inspect.ismethoddescriptor(value) and callable(value):
            found[f"call {name}.{member}"] = "(*args, **kwargs)"  # inherited from a built-in
        elif (
            not recording
            or member in documented
            or isinstance(value, property)
            or member in getattr(kind, "__dataclass_fields__", getattr(kind, "_fields", ()))
        ):
            found[f"attribute {name}.{member}"] = ""
    return found


def _examples(scratch, config):
    """Objects whose attributes, or whose class, can only be seen once a call has made them."""
    import millpond.engine as mp
    from millpond.cache import metrics
    from millpond.engine.models import load_model
    from millpond.fs import CachedFileSystem
    from millpond.tensor_io import DamagedRecordError, open_checkpoint, open_dataset

    (scratch / "data.jsonl").write_text('{"a": 1}\nnot JSON\n')
    fs = CachedFileSystem(fsspec.filesystem("file"), config=config)
    checkpoint = open_checkpoint(RELEASES / "0.1.0/model", config=config)
    data = open_dataset(scratch / "data.jsonl", config=config)
    try:
        data[1]
    except DamagedRecordError as error:
        damage = error
    model = load_model(RELEASES / "0.1.0/model", config=config)
    graph = mp.Graph()
    x = graph.placeholder(np.float32, ())
    y, session = -x, mp.Session(graph)
    plugin = mp.Plugin(device_type="cpu", optimize=lambda graph, request, state: graph)
    with mp.register_plugin(plugin) as registration:
        (optimizer,) = mp.create_optimizers(["cpu"])
    with fs.open(scratch / "data.jsonl") as reading, fs.open(scratch / "new", "wb") as writing:
        pass
    counter = metrics.Counter("interface_example", "")
    counter.delete()
    found = {
        "cache.metrics.Counter": counter,
        "fs.CachedFileSystem": fs,
        "fs.CachedFileSystem.open()": reading,
        "fs.CachedFileSystem.open(wb)": writing,
        "fs.CachedFileSystem.snapshot()": fs.snapshot(str(scratch / "data.jsonl")),
        "tensor_io.Checkpoint": checkpoint,
        "tensor_io.Checkpoint.slice()": checkpoint.slice(next(iter(checkpoint))),
        "tensor_io.DamagedRecordError": damage,
        "tensor_io.Dataset": data,
        "tensor_io.Loader": data.loader(1),
        "tensor_io.BatchSampler": data.batch_sampler(1),
        "tensor_io.Dataset.to_torch()": data.to_torch(batch_size=1),
        "tensor_io.Pipeline": data.filter(bool),
        "tensor_io.Pipeline.loader()": data.filter(bool).loader(1),
        "engine.Graph": graph,
        "engine.Graph.library": graph.library,
        "engine.Variable": graph.variable(np.float32, ()),
        "engine.Graph.import_bytes()": mp.Graph().import_bytes(graph.to_bytes()),
        "engine.Node": y.node,
        "engine.Symbol": y,
        "engine.Function": mp.Function.from_graph(graph, "f", [x], [y], body=[y.node]),
        "engine.Session": session,
        "engine.Session.partial_run()": session.partial_run([y], [x]),
        "engine.SGD": mp.SGD(0.1),
        "engine.AdamW": mp.AdamW(0.1),
        "engine.tensor()": mp.tensor([1.0]),
        "engine.function()": mp.function(mp.exp),
        "engine.register_plugin()": registration,
        "engine.create_optimizers()[0]": optimizer,
        "engine.models.Model": model,
        "engine.models.Tokenizer": model.tokenizer,
    }
    return {f"millpond.{name}": example for name, example in found.items()}


def _settings():
    defaults = dataclasses.asdict(CacheConfig()) | {"cache_dir": ""}  # it depends on the user
    return {f"setting {name}": str(value) for name, value in defaults.items()}


def _variables(documented):
    """A setting's variable counts if a bad value is refused, and any other if the source has it."""
    names = set()
    for field in dataclasses.fields(CacheConfig):
        with mock.patch.dict(os.environ, {(name := f"MILLPOND_{field.name.upper()}"): "://"}):
            try:
                CacheConfig.load()
            except ValueError:
                names.add(name)
    for layer in {name.partition(".")[0] for name in MODULES}:
        for path in (ROOT / layer).rglob("*.py"):
            texts = re.findall(r'"([A-Z]{2,}(?:_[A-Z]+)+)"', path.read_text())
            names |= {it for it in texts if documented is None or it in documented}
    return {f"variable {name}": "" for name in sorted(names)}


def _metrics(config):
    from millpond.cache import metrics

    found = {}
    for family in metrics.CacheCollector(config=config).collect():
        labels = sorted({label for sample in family.samples for label in sample.labels})
        found[f"metric {family.name}"] = " ".join([family.type, *labels])
    return found


def _packaging():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    found = {f"extra {name}": "" for name in project["optional-dependencies"]}
    for kind, table in {
        "scheme": project["entry-points"]["fsspec.specs"],
        "script": project["scripts"],
    }.items():
        for name, target in table.items():
            pkgutil.resolve_name(target)
            found[f"{kind} {name}"] = ""
    return found


def _commands(command, name):
    yield f"command {name}", ""
    arguments = 0
    for parameter in command.params:
        is_flag = getattr(parameter, "is_flag", False)
        detail = (
            "flag" if is_flag else "many" if parameter.multiple or parameter.nargs < 0 else "one"
        )
        detail += ", required" if parameter.required else f", default {parameter.default!r}"
        if parameter.param_type_name == "argument":
            yield f"argument {name} #{(arguments := arguments + 1)}", detail
        else:
            for spelling in [*parameter.opts, *parameter.secondary_opts]:
                yield f"option {name} {spelling}", detail
    for word, below in sorted(getattr(command, "commands", {}).items()):
        yield from _commands(below, f"{name} {word}")


if __name__ == "__main__":
    print(end=to_text(describe(recording=True)))
