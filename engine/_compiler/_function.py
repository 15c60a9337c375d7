"""`function`: Python code traced once for each kind of argument, then replayed from a plan."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from .._core import (
    CPU,
    LEAF,
    Array,
    EagerTensor,
    Structure,
    Tensor,
    TensorSpec,
    as_array,
    as_tensor,
    context,
    flatten,
    graph_for,
    unflatten,
)
from .._graphs import Function, Symbol, Trace, name_of, trace
from ._instantiation import instantiate, specialize
from ._partition import uses_devices
from ._plan import Plan

_MAX_TRACES = 32
_DATA = (EagerTensor, np.ndarray, np.generic)


class _PlannedTrace:
    """One trace, and its plan once it has been asked for."""

    def __init__(self, traced: Trace, *, optimize: bool, static_arguments: list[Any]) -> None:
        self.trace = traced
        self.is_single = traced.structure is LEAF
        self._static_arguments = static_arguments  # kept alive, since the key may hold their ids
        self._optimize = optimize

    @functools.cached_property
    def plan(self) -> Plan:
        function, captures, _ = self.trace
        declared = function.inputs[: len(function.inputs) - len(captures)]
        nested = any(node.type == "call" for node in function.body)
        if not (self._optimize or nested or uses_devices(function.graph)):
            # Nothing would change the graph, so skip its copy.
            bound = dict(zip(function.inputs[len(declared) :], captures, strict=True))
            return Plan(
                Function(function.name, function.graph, declared, function.outputs), bound=bound
            )
        arguments = [*(symbol.spec for symbol in declared), *captures]
        devices = [symbol.device for symbol in declared]
        return instantiate(function, arguments, devices, optimize=self._optimize)


class TracedFunction:
    """What `function` returns: Python code, with a trace and a plan for each kind of argument."""

    def __init__(self, body: Callable[..., Any], *, optimize: bool) -> None:
        functools.update_wrapper(self, body, updated=())
        self._body = body
        self._optimize = optimize
        self._entries: dict[Hashable, _PlannedTrace] = {}
        self._shortcuts: dict[Hashable, _PlannedTrace] = {}
        self._attribute = ""

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = name

    def __get__(self, instance: object, owner: type | None = None) -> "TracedFunction":
        """As a method, each object gets traces of its own, which go when it does."""
        if instance is None or not self._attribute:
            return self
        bound = TracedFunction(self._body.__get__(instance), optimize=self._optimize)
        return vars(instance).setdefault(self._attribute, bound)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The usual call, of a few plain tensors or arrays, finds its trace without flattening.
        shortcut, arrays = [], []
        for value in args:
            if type(value) is EagerTensor:
                shortcut.append((value.spec, value.device))
                arrays.append(value.array)
            elif type(value) is np.ndarray and value.dtype.isnative:
                shortcut.append((value.dtype, value.shape))
                arrays.append(value)
        is_plain = len(arrays) == len(args) and not kwargs
        entry = self._shortcuts.get(tuple(shortcut)) if is_plain else None
        if entry is None or context.graph is not None or context.tapes:
            leaves, structure = flatten((args, kwargs) if kwargs else args, unpack=True)
            if graph_for(leaves) is not None:
                return self._body(*args, **kwargs)
            entry, arrays = self._look_up(leaves, structure, bool(kwargs))
            if context.tapes:
                function, captures, results = entry.trace
                data = [as_tensor(leaf) for leaf in leaves if isinstance(leaf, _DATA)]
                return unflatten(results, function.inline([*data, *captures]))
            if is_plain:
                self._shortcuts[tuple(shortcut)] = entry
        plan = entry.plan
        outputs = plan.run(arrays)
        if entry.is_single:
            return EagerTensor(outputs[0], plan.output_devices[0])
        return unflatten(entry.trace.structure, map(EagerTensor, outputs, plan.output_devices))

    def trace(self, *args: Any, **kwargs: Any) -> Function:
        """The function recorded for such arguments, with the tensors that it closes over."""
        function, captures, _ = self._entry_for(args, kwargs).trace
        if not captures:
            return function
        specs = [each.spec for each in function.inputs[: -len(captures)]]
        return specialize(function, [*specs, *captures], [CPU] * len(specs))

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """The plan for such arguments; its `function` is the graph after the passes."""
        return self._entry_for(args, kwargs).plan

    def _entry_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _PlannedTrace:
        leaves, structure = flatten((args, kwargs) if kwargs else args, unpack=True)
        return self._look_up(leaves, structure, bool(kwargs))[0]

    def _look_up(
        self, leaves: list[Any], structure: Structure, has_keywords: bool
    ) -> tuple[_PlannedTrace, list[Array]]:
        arrays: list[Array] = []
        key: list[Any] = [structure, has_keywords]
        for leaf in leaves:
            if isinstance(leaf, EagerTensor):
                arrays.append(leaf.array)
                key.append((leaf.spec, leaf.device))
            elif isinstance(leaf, _DATA):
                arrays.append(array := as_array(leaf))
                key.append(((array.dtype, array.shape), CPU))
            elif isinstance(leaf, Tensor):
                key.append(id(leaf))  # a weight, whose `==` is elementwise
            else:
                # As text, 0.0 differs from -0.0, and NaN equals itself.
                key.append((type(leaf), repr(leaf) if type(leaf) is float else leaf, None))
        signature = tuple(key)
        try:
            entry = self._entries.get(signature)
        except TypeError as error:
            raise TypeError(
                f"arguments of {name_of(self._body)} must be tensors, arrays or hashable: {error}"
            ) from None
        if entry is None:
            entry = self._trace(leaves, structure, has_keywords, arrays)
            for oldest in list(self._entries)[: -_MAX_TRACES + 1]:
                self._entries.pop(oldest, None)
                self._shortcuts.clear()
            self._entries[signature] = entry
        return entry, arrays

    def _trace(
        self, leaves: list[Any], structure: Structure, has_keywords: bool, arrays: list[Array]
    ) -> _PlannedTrace:
        def body(*symbols: Symbol) -> Any:
            remaining = iter(symbols)
            filled = [next(remaining) if isinstance(leaf, _DATA) else leaf for leaf in leaves]
            arguments = unflatten(structure, filled)
            args, kwargs = arguments if has_keywords else (arguments, {})
            return self._body(*args, **kwargs)

        specs = [TensorSpec(array.dtype, array.shape) for array in arrays]
        data = [leaf for leaf in leaves if isinstance(leaf, _DATA)]
        devices = [leaf.device if isinstance(leaf, Tensor) else CPU for leaf in data]
        traced = trace(body, specs, name=name_of(self._body), devices=devices)
        for captured in traced.captures:
            if isinstance(captured, Symbol):
                raise ValueError(
                    f"{name_of(self._body)} uses {captured.name} from another graph or trace; "
                    "pass it as an argument"
                )
        kept = [leaf for leaf in leaves if not isinstance(leaf, _DATA)]
        return _PlannedTrace(traced, optimize=self._optimize, static_arguments=kept)


def function(body: Callable[..., Any] | None = None, *, optimize: bool = True) -> Any:
    """Trace `body` on its first call with each set of shapes, and replay the result afterwards.

    Tensors, NumPy arrays and NumPy scalars, however nested, are data. Any other argument is
    fixed in the trace, so a new value traces again. Tensors that `body` closes over are read
    where they lie. `optimize=False` skips the passes.
    """
    if body is None:
        return functools.partial(function, optimize=optimize)
    return TracedFunction(body, optimize=optimize)
