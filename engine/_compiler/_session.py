"""Sessions: running parts of a graph, given values for some of its tensors."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .._core import (
    CPU,
    DTypeError,
    EagerTensor,
    Tensor,
    as_array,
    flatten,
    is_compatible,
    is_float,
    run_now,
    tensor,
    unflatten,
)
from .._graphs import (
    CONSTANT,
    EXTERNAL,
    PLACEHOLDER,
    VARIABLE,
    Function,
    Graph,
    Node,
    Symbol,
    ancestors,
    copy_function,
    extend_graph,
    new_handle,
)

Feeds = Mapping[Any, Any]
_MAX_FUNCTIONS = 64


class Session:
    """Runs a graph, which may go on growing, and holds the values of its variables."""

    def __init__(self, graph: Graph) -> None:
        from ...cache._base import ForkSafeLock

        self.graph = graph
        self._lock = ForkSafeLock()  # guards everything below
        self._loaded: list[Node] = []
        self._revision = graph.revision
        self._handles: dict[Symbol, np.ndarray] = {}
        self._functions: dict[tuple[Any, ...], tuple[Function, list[np.ndarray]]] = {}
        self._closed = False

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Let go of the plans and the variables."""
        with self._lock:
            self._closed = True
            self._functions.clear()
            self._handles.clear()

    def run(self, fetches: Any, feeds: Feeds | None = None) -> Any:
        """The fetched tensors as NumPy arrays, nested like `fetches`. A fetched op gives None.

        Tensors and ops may be given by name. Any tensor may be fed, and only what the fetches
        then depend on runs.
        """
        leaves, structure = flatten(fetches)
        wanted = [self._resolve(leaf) for leaf in leaves]
        fed = self._convert(feeds or {})
        key = (tuple(map(id, wanted)), tuple(map(id, fed)))
        with self._lock:
            self._load()
            if key not in self._functions:
                if len(self._functions) >= _MAX_FUNCTIONS:
                    del self._functions[next(iter(self._functions))]
                self._functions[key] = self._cut(wanted, list(fed))
            function, handles = self._functions[key]
        results = iter(function.run([*fed.values(), *handles]))
        return unflatten(
            structure, [None if isinstance(x, Node) else next(results) for x in wanted]
        )

    def extend(self, data: bytes) -> None:
        """Add the new ops of a saved graph that has grown from this one."""
        extend_graph(self.graph, Graph.from_bytes(data))

    def partial_run(self, fetches: Any, feeds: Iterable[Symbol | str]) -> "PartialRun":
        """Declare one run that will be fed and fetched in stages."""
        wanted = [self._resolve(leaf) for leaf in flatten(fetches)[0]]
        declared = [self.graph.tensor(feed) for feed in feeds]
        with self._lock:
            self._load()
            handles = self._handles_in(_needed(wanted, declared))
        return PartialRun(self, wanted, declared, handles)

    def _resolve(self, fetch: Symbol | Node | str) -> Symbol | Node:
        found = self.graph[fetch] if isinstance(fetch, str) else fetch
        if isinstance(found, Node) and found.graph is self.graph:
            return found
        return self.graph.tensor(found)  # pyright: ignore[reportArgumentType]

    def _convert(self, feeds: Feeds) -> dict[Symbol, np.ndarray]:
        fed: dict[Symbol, np.ndarray] = {}
        for key, value in feeds.items():
            if (symbol := self.graph.tensor(key)) in fed:
                raise ValueError(f"{symbol.name} is fed twice")
            fed[symbol] = _feed_array(symbol, value)
        return fed

    def _load(self) -> None:
        if self._closed:
            raise RuntimeError("this session is closed; make a new one")
        graph = self.graph
        if graph.revision != self._revision:
            if edited := [node for node in self._loaded if node.revision > self._revision]:
                raise RuntimeError(
                    f"{edited[0].name} was changed after this session loaded it; make a new session"
                )
            self._revision = graph.revision
        if graph.node_count != len(self._loaded):
            self._loaded = graph.nodes

    def _handles_in(self, nodes: Iterable[Node]) -> dict[Symbol, np.ndarray]:
        symbols = [node.outputs[0] for node in nodes if node.op is VARIABLE]
        return {s: self._handles.setdefault(s, new_handle(s.node.name)) for s in symbols}

    def _cut(
        self, wanted: list[Symbol | Node], fed: list[Symbol]
    ) -> tuple[Function, list[np.ndarray]]:
        body = _needed(wanted, fed)
        handles = self._handles_in(body)
        body -= {handle.node for handle in handles}
        outputs = [each for each in wanted if isinstance(each, Symbol)]
        function = copy_function(self.graph, "session", [*fed, *handles], outputs, body)
        return function, list(handles.values())


def _needed(wanted: Iterable[Symbol | Node], given: Iterable[Symbol]) -> set[Node]:
    """The ops that must run to get from `given` to `wanted`."""
    known = set(given)
    supplied = {symbol.node for symbol in known if len(symbol.node.outputs) == 1}
    roots = {each if isinstance(each, Node) else each.node for each in wanted if each not in known}
    nodes = ancestors(roots - supplied, stop_at=known)
    if unfed := sorted(f"{node.name}:0" for node in nodes if node.op is PLACEHOLDER):
        raise ValueError(f"these fetches need a value for {', '.join(unfed)}; add it to the feeds")
    return nodes


def _feed_array(symbol: Symbol, value: Any) -> np.ndarray:
    given = as_array(value)
    if not is_compatible(given.shape, symbol.spec.shape):
        raise ValueError(f"{symbol.name} is {symbol.spec}, but was fed shape {list(given.shape)}")
    with np.errstate(invalid="ignore"):
        array = given.astype(symbol.dtype, copy=False)
    if array is not given and not is_float(symbol.dtype) and not np.array_equal(array, given):
        raise DTypeError(f"{symbol.name} is {symbol.dtype}, which cannot hold the values fed to it")
    return array


class PartialRun:
    """One run of a graph, in stages. No op runs twice; see `Session.partial_run`."""

    def __init__(
        self,
        session: Session,
        fetches: Iterable[Symbol | Node],
        feeds: Iterable[Symbol],
        handles: Mapping[Symbol, np.ndarray],
    ) -> None:
        self._session = session
        self._unfetched, self._unfed = set(fetches), set(feeds)
        self._values: dict[Symbol, Tensor] = {
            symbol: EagerTensor(handle, symbol.device) for symbol, handle in handles.items()
        }
        self._done = {handle.node for handle in handles}

    def run(self, fetches: Any, feeds: Feeds | None = None) -> Any:
        """Like `Session.run`. Each declared feed and fetch may be used once."""
        session = self._session
        leaves, structure = flatten(fetches)
        wanted, fed = [session._resolve(leaf) for leaf in leaves], session._convert(feeds or {})
        with session._lock:
            session._load()
        for kind, used, remaining in (
            ("feed", fed, self._unfed),
            ("fetch", wanted, self._unfetched),
        ):
            if wrong := [each for each in used if each not in remaining]:
                raise ValueError(f"{kind} {wrong[0].name} was not declared, or was already used")
        unfed = self._unfed - fed.keys()
        nodes = _needed(wanted, [*self._values, *fed, *unfed]) - self._done
        read = [*wanted, *(source for node in nodes for source in node.inputs)]
        if missing := sorted({each.name for each in read if each in unfed}):
            raise ValueError(f"these fetches need {', '.join(missing)}, which is not fed yet")

        self._unfed, self._unfetched = unfed, self._unfetched - set(wanted)
        values = self._values
        values.update((x, tensor(array.copy(), x.node.device or CPU)) for x, array in fed.items())
        for node in session.graph.ordered(nodes):
            results = _run_node(node, [values[source] for source in node.inputs])
            for output, result in zip(node.outputs, results, strict=True):
                if output not in unfed:
                    values.setdefault(output, result)
            self._done.add(node)
        found = [None if isinstance(x, Node) else values[x].numpy().copy() for x in wanted]
        return unflatten(structure, found)


def _run_node(node: Node, inputs: list[Tensor]) -> list[Tensor]:
    if node.op is EXTERNAL:
        return [node.attrs["value"]]
    if node.op is CONSTANT:
        return [tensor(node.attrs["value"], node.device or CPU)]
    return run_now(node.op, inputs, node.attrs, node.device)
