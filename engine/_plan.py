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
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from ._devices import CPU
from ._function import Function
from ._kernels import Arrays, Step, bind, execute
from ._node import CONSTANT, EXTERNAL, PLACEHOLDER, Node, Symbol, base_of
from ._shapes import TensorSpec, is_compatible, is_static
from ._tensor import Tensor, Weight

# Above this size, binding again is cheaper than copying an input in or an output out.
_MAX_COPIED_BYTES = 256 * 1024
_ALIGNMENT = 64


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

    @np.errstate(all="ignore")
    def run(self, arrays: Arrays) -> list[np.ndarray]:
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
    __slots__ = ("memory", "users")

    def __init__(self, size: int) -> None:
        raw = np.empty(size + _ALIGNMENT, np.uint8)
        start = -raw.ctypes.data % _ALIGNMENT
        self.memory = raw[start : start + size]
        self.users = 0


class _Arena:
    """Hands out buffers, and hands them out again once their values are dead."""

    def __init__(self, *, reuse: bool) -> None:
        self.total_bytes = 0
        self._reuse = reuse
        self._free: list[_Block] = []  # by size
        self._blocks: dict[Symbol, _Block] = {}

    def allocate(self, symbol: Symbol) -> np.ndarray:
        size = _byte_size(symbol.spec)
        position = bisect.bisect_right(self._free, size, key=_block_size)
        if position and _block_size(self._free[position - 1]) == size:
            block = self._free.pop(position - 1)  # the last one freed is the likeliest in cache
        elif position < len(self._free) and _block_size(self._free[position]) <= 4 * size:
            block = self._free.pop(position)
        else:
            block = _Block(size)
            self.total_bytes += size
        block.users = 1
        self._blocks[symbol] = block
        return np.ndarray(symbol.shape, symbol.dtype, block.memory)

    def share(self, symbol: Symbol, source: Symbol) -> None:
        if block := self._blocks.get(source):
            block.users += 1
            self._blocks[symbol] = block

    def release(self, symbol: Symbol) -> None:
        if block := self._blocks.pop(symbol, None):
            block.users -= 1
            if not block.users and self._reuse:
                bisect.insort(self._free, block, key=_block_size)


class _Binding:
    """One set of buffers, and the steps that are bound to them."""

    def __init__(self, function: Function, values: "_Values", arena: _Arena) -> None:
        self.function = function
        self.arena = arena
        self.steps: list[Step] = []
        self._values = values
        self._inputs: list[tuple[Symbol, np.ndarray | None]] = []
        self._outputs: list[tuple[Symbol, bool]] = []  # with whether it must be copied out
        self._large_outputs = {
            base
            for base in map(base_of, function.outputs)
            if not is_static(base.spec.shape) or _byte_size(base.spec) > _MAX_COPIED_BYTES
        }

    def first_run(self, arrays: Arrays) -> list[np.ndarray]:
        function, values = self.function, self._values
        written = {base_of(each) for node in function.body for each in node.written_inputs()}
        for symbol, array in zip(function.inputs, arrays, strict=True):
            if symbol in written or array.nbytes > _MAX_COPIED_BYTES or array.dtype.hasobject:
                values.late[symbol] = array
            else:
                values.fixed[symbol] = array.copy()
            self._inputs.append((symbol, values.fixed.get(symbol)))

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
            self._outputs.append((symbol, base_of(symbol) not in unclaimed))
            unclaimed.discard(base_of(symbol))
        return self._collect()

    def replay(self, arrays: Arrays) -> list[np.ndarray]:
        for (symbol, buffer), array in zip(self._inputs, arrays, strict=True):
            if buffer is None:
                self._values.late[symbol] = array
            else:
                buffer[...] = array
        for step in self.steps:
            step()
        return self._collect()

    def _collect(self) -> list[np.ndarray]:
        read = self._values.read
        results = [read(symbol).copy() if copy else read(symbol) for symbol, copy in self._outputs]
        self._values.late.clear()
        return results

    def _bind(self, node: Node) -> Step | None:
        """Place the node's outputs, and give the step, if any, that computes them."""
        values = self._values
        if node.op is CONSTANT:
            values.fixed[node.outputs[0]] = node.attrs["value"]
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
        fixed = self._values.fixed
        views = execute(node.op, [fixed[source] for source in node.inputs], node.attrs, CPU)
        for output, source, view in zip(node.outputs, node.inputs, views, strict=False):
            if view.size and not np.may_share_memory(view, fixed[source]):
                # Only a reshape of a strided array gets here: it cannot be a view.
                fixed[output] = self.arena.allocate(output)
                return partial(np.copyto, fixed[output].reshape(source.shape), fixed[source])
            fixed[output] = view
            self.arena.share(output, source)
        return None


class _Values:
    """Where each tensor's array is, and the steps that look their operands up in every run."""

    def __init__(self, externals: Mapping[Symbol, Tensor]) -> None:
        self._externals = externals
        self.fixed: dict[Symbol, np.ndarray] = {}
        self.late: dict[Symbol, np.ndarray] = {}
        self.made_each_run: set[Symbol] = set()

    def fix(self, symbol: Symbol) -> bool:
        """Whether `symbol` is fixed. A resident weight becomes so here, at its first use."""
        if symbol not in self.fixed and symbol in self._externals:
            value = self._externals[symbol]
            if not isinstance(value, Weight) or value.resident:
                self.fixed[symbol] = value.numpy()
        return symbol in self.fixed

    def read(self, symbol: Symbol) -> np.ndarray:
        if (array := self.fixed.get(symbol)) is None and (array := self.late.get(symbol)) is None:
            return self._externals[symbol].numpy()
        return array

    def drop(self, symbols: Sequence[Symbol]) -> None:
        for symbol in symbols:
            del self.late[symbol]

    def bind(self, node: Node) -> Step:
        inputs = [self.read(source) for source in node.inputs]
        outputs = [self.read(output) for output in node.outputs]
        return bind(node.op, inputs, outputs, node.attrs, node.device or CPU)

    def bind_and_run(self, node: Node) -> None:
        for output in node.outputs:
            if output not in self.fixed:
                self.late[output] = np.empty(output.shape, output.dtype)
        self.bind(node)()

    def execute(self, node: Node) -> None:
        inputs = [self.read(source) for source in node.inputs]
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


def _byte_size(spec: TensorSpec) -> int:
    return math.prod(spec.shape or ()) * spec.dtype.itemsize


def _block_size(block: _Block) -> int:
    return block.memory.size
