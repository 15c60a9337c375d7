"""A plan: a function's ops bound to preallocated buffers, to be replayed.

The first run binds each op just before it runs it, so a weight is not asked for until it is
needed. A value is *fixed* if it lies at the same address in every run: small inputs (which are
copied in), constants, resident weights and intermediate results. The others are *late*: large
inputs and outputs, streamed weights, and results whose shape depends on the data. An op whose
operands are all fixed is bound once; one that touches a late value is bound in every run.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from .._core import (
    CPU,
    HOST,
    Array,
    Arrays,
    Step,
    Tensor,
    TensorSpec,
    Weight,
    backend_of,
    bind,
    bind_transfer,
    copy_array,
    execute,
    from_host,
    get_op,
    is_compatible,
    is_static,
)
from .._graphs import CONSTANT, EXTERNAL, PLACEHOLDER, TRANSFER, Function, Node, Symbol, base_of


class Plan:
    """Runs one function for one set of input shapes. Any number of threads may call it."""

    def __init__(
        self,
        function: Function,
        *,
        bound: Mapping[Symbol, Tensor] | None = None,
        reuse_buffers: bool = True,
    ) -> None:
        """`bound` gives tensors for those placeholders that are not inputs of `function`."""
        self.function = function
        self.output_devices = [output.device for output in function.outputs]
        self._externals = {
            **{n.outputs[0]: n.attrs["value"] for n in function.body if n.op is EXTERNAL},
            **(bound or {}),
        }
        self._reuse_buffers = reuse_buffers
        self._idle: list[_Binding] = []

    @property
    def buffer_bytes(self) -> int:
        """The memory kept between runs for intermediate results."""
        return sum(binding.arena.total_bytes for binding in self._idle)

    @property
    def step_count(self) -> int:
        """How many calls a replay makes; 0 before the first run."""
        return len(self._idle[-1].steps) if self._idle else 0

    @property
    def partitions(self) -> dict[str, list[Node]]:
        """The ops that run on each device. A `transfer` is listed where it arrives."""
        found: dict[str, list[Node]] = {}
        for node in self.function.body:
            found.setdefault(node.device or CPU, []).append(node)
        return found

    @np.errstate(all="ignore")
    def run(self, arrays: Arrays) -> list[Array]:
        # A binding is out of the list while in use, and one that fails is not put back.
        try:
            binding = self._idle.pop()
        except IndexError:
            binding = None
        if binding is None:
            binding = _Binding(
                self.function, _Values(self._externals), _Arena(reuse=self._reuse_buffers)
            )
            outputs = binding.first_run(arrays)
        else:
            outputs = binding.replay(arrays)
        self._idle.append(binding)
        return outputs


class _Block:
    __slots__ = ("device", "memory", "size", "users")

    def __init__(self, size: int, device: str) -> None:
        self.memory = backend_of(device).allocate(size)
        self.size, self.device = size, device
        self.users = 0


class _Arena:
    """Hands out buffers, and hands them out again once their values are dead."""

    def __init__(self, *, reuse: bool) -> None:
        self.total_bytes = 0
        self._reuse = reuse
        self._free: dict[str, list[_Block]] = defaultdict(list)  # each device's, by size
        self._blocks: dict[Symbol, _Block] = {}

    def allocate(self, symbol: Symbol) -> Array:
        size, free = _byte_size(symbol.spec), self._free[symbol.device]
        position = bisect.bisect_right(free, size, key=_block_size)
        if position and free[position - 1].size == size:
            block = free.pop(position - 1)  # the last one freed is the likeliest in cache
        elif position < len(free) and free[position].size <= 4 * size:
            block = free.pop(position)
        else:
            block = _Block(size, symbol.device)
            self.total_bytes += size
        block.users = 1
        self._blocks[symbol] = block
        return backend_of(symbol.device).carve(block.memory, symbol.shape, symbol.dtype)

    def share(self, symbol: Symbol, source: Symbol) -> None:
        if block := self._blocks.get(source):
            block.users += 1
            self._blocks[symbol] = block

    def release(self, symbol: Symbol) -> None:
        if block := self._blocks.pop(symbol, None):
            block.users -= 1
            if not block.users and self._reuse:
                bisect.insort(self._free[block.device], block, key=_block_size)


class _Binding:
    """One set of buffers, and the steps that are bound to them."""

    def __init__(self, function: Function, values: "_Values", arena: _Arena) -> None:
        self.function = function
        self.arena = arena
        self.steps: list[Step] = []
        self._values = values
        self._inputs: list[tuple[int, Symbol, Array | None, bool]] = []
        self._results: list[Callable[[], Array]] = []  # each gives an output of the caller's own
        self._large_outputs = set(filter(_is_large, map(base_of, function.outputs)))

    def first_run(self, arrays: Arrays) -> list[Array]:
        function, values = self.function, self._values
        written = {base_of(each) for node in function.body for each in node.written_inputs()}
        for symbol, array in zip(function.inputs, arrays, strict=True):
            if symbol in written or _is_large(symbol) or array.dtype.hasobject:
                values.late[symbol] = array
            else:
                values.fixed[symbol] = copy_array(array, symbol.device, symbol.device)
            on_host = backend_of(symbol.device) is HOST
            self._inputs.append((len(self._inputs), symbol, values.fixed.get(symbol), on_host))

        dying = _last_uses(function)
        for node in function.body:
            if step := self._bind(node):
                step()
                self.steps.append(step)
            if late := [symbol for symbol in dying[node] if symbol in values.late]:
                values.drop(late)
                self.steps.append(partial(values.drop, late))
            for symbol in dying[node]:
                self.arena.release(symbol)
        self.steps = _merge(self.steps)

        unclaimed = {s for s in self._large_outputs if s in values.made_each_run}
        for symbol in function.outputs:
            if base_of(symbol) in unclaimed:
                self._results.append(partial(values.read, symbol))
            else:
                self._results.append(values.bind_copy_out(symbol))
            unclaimed.discard(base_of(symbol))
        return self._collect()

    def replay(self, arrays: Arrays) -> list[Array]:
        for position, symbol, buffer, on_host in self._inputs:
            if buffer is None:
                self._values.late[symbol] = arrays[position]
            elif on_host:
                buffer[...] = arrays[position]
            else:
                backend_of(symbol.device).bind_copy(buffer, arrays[position])()
        for step in self.steps:
            step()
        return self._collect()

    def _collect(self) -> list[Array]:
        results = [result() for result in self._results]
        self._values.late.clear()
        return results

    def _bind(self, node: Node) -> Step | None:
        """Place the node's outputs, and give the step, if any, that computes them."""
        values = self._values
        if node.op is CONSTANT:
            values.fixed[node.outputs[0]] = from_host(node.attrs["value"], node.outputs[0].device)
            return None
        if node.op is EXTERNAL or node.op is PLACEHOLDER:
            return None
        inputs_fixed = all([values.fix(source) for source in node.inputs])  # noqa: C419
        if node.op.view:
            if inputs_fixed:
                return self._bind_view(node)
            for output, source in zip(node.outputs, node.inputs, strict=False):
                self.arena.share(output, source)
            return partial(values.execute, node)
        if not all(is_static(symbol.spec.shape) for symbol in (*node.inputs, *node.outputs)):
            values.made_each_run.update(node.outputs)
            return partial(values.execute, node)
        for output in node.outputs:
            if output in self._large_outputs:
                values.made_each_run.add(output)
            else:
                values.fixed[output] = self.arena.allocate(output)
        if inputs_fixed and all(output in values.fixed for output in node.outputs):
            return values.bind(node)
        return partial(values.bind_and_run, node)

    def _bind_view(self, node: Node) -> Step | None:
        fixed, device = self._values.fixed, node.device or CPU
        backend = backend_of(device)
        views = execute(node.op, [fixed[source] for source in node.inputs], node.attrs, device)
        for output, source, view in zip(node.outputs, node.inputs, views, strict=False):
            if (
                view is not fixed[source]
                and view.size
                and not backend.overlaps(view, fixed[source])
            ):
                # Only a reshape of a strided array gets here: it cannot be a view.
                fixed[output] = self.arena.allocate(output)
                (target,) = execute(
                    get_op("reshape"), [fixed[output]], {"shape": source.shape}, device
                )
                return backend.bind_copy(target, fixed[source])
            fixed[output] = view
            self.arena.share(output, source)
        return None


class _Values:
    """Where each tensor's array is, and the steps that look their operands up in every run."""

    def __init__(self, externals: Mapping[Symbol, Tensor]) -> None:
        self._externals = externals
        self.fixed: dict[Symbol, Array] = {}
        self.late: dict[Symbol, Array] = {}
        self.made_each_run: set[Symbol] = set()

    def fix(self, symbol: Symbol) -> bool:
        """Whether `symbol` is fixed. A resident weight becomes so here, at its first use."""
        if symbol not in self.fixed and symbol in self._externals:
            value = self._externals[symbol]
            if not isinstance(value, Weight) or value.resident:
                self.fixed[symbol] = value._storage()
        return symbol in self.fixed

    def read(self, symbol: Symbol) -> Array:
        if (array := self.fixed.get(symbol)) is None and (array := self.late.get(symbol)) is None:
            return self._externals[symbol]._storage()
        return array

    def bind_copy_out(self, symbol: Symbol) -> Callable[[], Array]:
        if symbol in self.fixed and backend_of(symbol.device) is HOST:
            return self.fixed[symbol].copy
        return lambda: copy_array(self.read(symbol), symbol.device, symbol.device)

    def drop(self, symbols: Sequence[Symbol]) -> None:
        for symbol in symbols:
            del self.late[symbol]

    def bind(self, node: Node) -> Step:
        inputs = [self.read(source) for source in node.inputs]
        outputs = [self.read(output) for output in node.outputs]
        if node.op is TRANSFER:
            return bind_transfer(outputs[0], inputs[0], node.inputs[0].device, node.device or CPU)
        return bind(node.op, inputs, outputs, node.attrs, node.device or CPU)

    def bind_and_run(self, node: Node) -> None:
        for output in node.outputs:
            if output not in self.fixed:
                self.late[output] = backend_of(output.device).empty(output.shape, output.dtype)
        self.bind(node)()

    def execute(self, node: Node) -> None:
        inputs = [self.read(source) for source in node.inputs]
        if node.op is TRANSFER:
            results = [copy_array(inputs[0], node.inputs[0].device, node.device or CPU)]
        else:
            results = execute(node.op, inputs, node.attrs, node.device or CPU)
        for output, array in zip(node.outputs, results, strict=True):
            if not is_compatible(array.shape, output.spec.shape):
                raise ValueError(
                    f"{output.name} is declared {output.spec} but is {list(array.shape)}"
                )
            self.late[output] = array


def _last_uses(function: Function) -> dict[Node, list[Symbol]]:
    """For each node, the values that are dead once it has run."""
    last = {symbol: node for node in function.body for symbol in (*node.outputs, *node.inputs)}
    for output in function.outputs:
        last.pop(output, None)
    dying: dict[Node, list[Symbol]] = {node: [] for node in function.body}
    for symbol, node in last.items():
        dying[node].append(symbol)
    return dying


def _merge(steps: Sequence[Step]) -> list[Step]:
    merged: list[Step] = []
    for merge, group in itertools.groupby(steps, lambda step: getattr(step, "merge", None)):
        run = list(group)
        merged += [merge(run)] if merge and len(run) > 1 else run
    return merged


def _is_large(symbol: Symbol) -> bool:
    limit = backend_of(symbol.device).max_copied_bytes
    return not is_static(symbol.spec.shape) or _byte_size(symbol.spec) > limit


def _byte_size(spec: TensorSpec) -> int:
    return math.prod(spec.shape or ()) * spec.dtype.itemsize


def _block_size(block: _Block) -> int:
    return block.size
