"""Two ways to offer a name whose code is not imported here, which keep imports pointing one way."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def bind_methods(owner: type, **bodies: Callable[..., Any]) -> None:
    """Give bodies to methods that `owner` only declares.

    A class declares a method, with its signature and docstring, when the code behind it is itself
    written in terms of that class. The module that has the code binds it. Each body must be a
    function that serves nothing else, because it takes the declaration's name.
    """
    for name, body in bodies.items():
        declared = vars(owner)[name]
        if isinstance(declared, property):
            bound = property(body, doc=declared.__doc__)
        elif isinstance(declared, staticmethod):
            bound = staticmethod(_described(body, declared.__func__))
        else:
            bound = _described(body, declared)
        setattr(owner, name, bound)


def _described(body: Any, declared: Any) -> Any:
    """`body`, as `help`, `inspect` and `pickle` should see it."""
    body.__wrapped__, body.__doc__ = declared, declared.__doc__ or body.__doc__
    body.__module__, body.__qualname__ = declared.__module__, declared.__qualname__
    if not declared.__name__.startswith("__"):  # pickle finds a bound method by its name
        body.__name__ = declared.__name__
    return body


def import_on_first_use(
    namespace: dict[str, Any], modules: Mapping[str, Sequence[str]]
) -> Callable[[str], Any]:
    """A `__getattr__` for the package with these globals, given each module's names.

    The package also imports the names under `TYPE_CHECKING`, so that tools see them.
    """
    package = namespace["__name__"]

    def find(name: str) -> Any:
        for module, names in modules.items():
            if name in names:
                namespace[name] = getattr(importlib.import_module(f".{module}", package), name)
                return namespace[name]
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
