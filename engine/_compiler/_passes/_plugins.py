"""Passes added from outside: for every graph, or for the graphs of one type of device."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ..._core import TensorSpec, is_compatible
from ..._graphs import Graph

PASS_NAMES = ("pruning", "constant_folding", "common_subexpressions", "fusion", "buffer_reuse")


def check_pass_names(names: Collection[str]) -> None:
    if unknown := sorted(set(names) - set(PASS_NAMES)):
        raise ValueError(f"there is no pass {unknown[0]!r}; the passes are {', '.join(PASS_NAMES)}")


@dataclass(frozen=True, kw_only=True)
class PassRequest:
    """What a pass must know besides the graph."""

    function_name: str
    feeds: tuple[str, ...]  # tensor names
    fetches: tuple[str, ...]
    preserve: frozenset[str]  # ops that must keep their names and values

    def checked(self, graph: Any, expected: Mapping[str, TensorSpec]) -> Graph:
        """What a pass returned, if it is a graph that can still serve this request."""
        if not isinstance(graph, Graph):
            raise RuntimeError(f"a pass returned {type(graph).__name__}; it must return the graph")
        if lost := sorted(name for name in (*self.preserve, *expected) if name not in graph):
            raise RuntimeError(f"a pass removed {lost[0]}, which it must preserve")
        for name, spec in expected.items():
            found = graph[name].spec
            if found.dtype != spec.dtype or not is_compatible(found.shape, spec.shape):
                raise RuntimeError(f"a pass changed {name} from {spec} to {found}")
        return graph


GraphPass = Callable[[Graph, PassRequest], Graph]


@dataclass(frozen=True, kw_only=True, eq=False)
class Plugin:
    """A pass for the graphs of one type of device.

    `optimize(graph, request, state)` edits the graph or builds another, and returns it. The state
    is what `create()` gave, or None; `destroy(state)` ends it. `disable` names built-in passes.
    """

    device_type: str = ""
    optimize: Callable[[Graph, PassRequest, Any], Graph] | None = None
    create: Callable[[], Any] | None = None
    destroy: Callable[[Any], None] | None = None
    disable: Collection[str] = ()


class PluginOptimizer:
    """A plug-in with its state. Close it, or use it in `with`."""

    def __init__(self, plugin: Plugin) -> None:
        self.plugin = plugin
        self._state = plugin.create() if plugin.create else None
        self._open = True

    def optimize(self, graph: Graph, request: PassRequest) -> Graph:
        if not self._open or self.plugin.optimize is None:
            raise RuntimeError(f"this optimizer for {self.plugin.device_type} is closed")
        return self.plugin.optimize(graph, request, self._state)

    def close(self) -> None:
        was_open, self._open = self._open, False
        if was_open and self.plugin.destroy:
            self.plugin.destroy(self._state)

    def __enter__(self) -> "PluginOptimizer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Registration:
    """Undoes a registration on `remove()`, or at the end of a `with` block."""

    def __init__(self, registry: dict["Registration", Any], entry: Any) -> None:
        self._registry = registry
        registry[self] = entry

    def remove(self) -> None:
        self._registry.pop(self, None)

    def __enter__(self) -> "Registration":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


_PLUGINS: dict[Registration, Plugin] = {}
_PASSES: dict[Registration, GraphPass] = {}


def register_plugin(plugin: Plugin) -> Registration:
    """Run `plugin` on each function planned from now on that has ops on its type of device."""
    for field in ("device_type", "optimize"):
        if not getattr(plugin, field):
            raise RuntimeError(f"the plug-in has no {field}; it needs one to be registered")
    check_pass_names(plugin.disable)
    return Registration(_PLUGINS, plugin)


def register_pass(run: GraphPass) -> Registration:
    """Run `run(graph, request)` once on each function planned from now on, on any device."""
    return Registration(_PASSES, run)


def registered_passes() -> list[GraphPass]:
    return list(_PASSES.values())


def create_optimizers(device_types: Iterable[str]) -> list[PluginOptimizer]:
    """An optimizer for each plug-in of these device types, in the order of registration."""
    kinds = {kind.lower() for kind in device_types}
    with ExitStack() as stack:
        plugins = [each for each in list(_PLUGINS.values()) if each.device_type.lower() in kinds]
        optimizers = [stack.enter_context(PluginOptimizer(plugin)) for plugin in plugins]
        stack.pop_all()  # they are closed here only if a later one fails to start
    return optimizers
