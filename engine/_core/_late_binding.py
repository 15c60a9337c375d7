"""Two ways to offer a name whose code is not imported here, which keep imports pointing one way."""

import functools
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
            bound = staticmethod(functools.update_wrapper(body, declared.__func__))
        else:
            description = declared.__doc__ or body.__doc__
            bound = functools.update_wrapper(body, declared)
            bound.__doc__ = description
        setattr(owner, name, bound)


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
