"""The body of one kernel, written in Python and recorded as LLVM IR.

Every kernel is `void kernel(int64 *arguments, int64 start, int64 stop, void *scratch)`. It does
tasks `start` to `stop`, serially, and has `SCRATCH_BYTES` of its own to work in. Vectors are
LLVM's generic ones, so one source serves SSE, AVX2, AVX-512 and NEON.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from llvmlite import ir

from ._target import HALVES_SYMBOL, Target
from ._values import ADDRESS, F32, F64, I8, I32, I64, Operand, Pointer, Value, Variable

KERNEL_TYPE = ir.FunctionType(ir.VoidType(), [ADDRESS, I64, I64, ADDRESS])


class Code:
    """The LLVM function that an emitter is writing: its arguments, loops and branches."""

    def __init__(self, name: str, target: Target) -> None:
        self.target, self.lanes = target, target.lanes
        self.module = ir.Module(name)
        self.module.triple = target.triple
        self.function = ir.Function(self.module, KERNEL_TYPE, name)
        self._entry: Any = ir.IRBuilder(self.function.append_basic_block())
        self._body = self.function.append_basic_block()
        self.builder: Any = ir.IRBuilder(self._body)
        arguments, start, stop, scratch = self.function.args
        self.arguments = Pointer(self, arguments, "int64")
        self.start, self.stop = Value(self, start), Value(self, stop)
        self.scratch = Pointer(self, scratch, "float32")
        self._arguments_read = 0

    def finish(self) -> str:
        self.builder.ret_void()
        self._entry.branch(self._body)
        return str(self.module)

    # Each of these reads the next of the launch's arguments.

    def integer(self) -> Value:
        self._arguments_read += 1
        return self.arguments.load(self._arguments_read - 1)

    def integers(self, count: int) -> list[Value]:
        return [self.integer() for _ in range(count)]

    def real(self, dtype: str = "float32") -> Value:
        return self.as_real(self.integer(), dtype)

    def as_real(self, argument: Value, dtype: str = "float32") -> Value:
        double = argument.convert("bitcast", F64)
        return double if dtype == "float64" else double.convert("fptrunc", F32)

    def pointer(self, dtype: str = "float32") -> Pointer:
        return self.at(self.integer(), dtype)

    def pointers(self, count: int) -> list[Pointer]:
        return [self.pointer() for _ in range(count)]

    # Values.

    def at(self, address: Value, dtype: str = "float32") -> Pointer:
        return Pointer(self, self.builder.inttoptr(address.ir, ADDRESS), dtype)

    def value(self, number: Operand) -> Value:
        """A Python int as an int64, or a float as a float32."""
        if isinstance(number, Value):
            return number
        return Value(self, I64(number) if isinstance(number, int) else F32(number))

    def vector(self, numbers: Sequence[int]) -> Value:
        """Constants, as int32."""
        return Value(self, ir.Constant(ir.VectorType(I32, len(numbers)), list(numbers)))

    def join(self, parts: Sequence[Value]) -> Value:
        """One vector of the lanes of 1, 2, 4... values of one width."""
        if len(parts) == 1:
            return parts[0]
        if parts[0].lanes == 1:  # in this form, consecutive loads become one
            vector = parts[0].splat(len(parts)).ir
            for lane, part in enumerate(parts[1:], 1):
                vector = self.builder.insert_element(vector, part.ir, I32(lane))
            return Value(self, vector)
        low, high = self.join(parts[: len(parts) // 2]), self.join(parts[len(parts) // 2 :])
        return low.shuffle(high, range(2 * low.lanes))

    def transpose(self, vectors: Sequence[Value]) -> list[Value]:
        """As many vectors as lanes. Each round swaps one bit between the two indexes."""
        rows, lanes = list(vectors), len(vectors)
        for bit in (1 << power for power in range(lanes.bit_length() - 1)):
            low = [lane + (lanes - bit if lane & bit else 0) for lane in range(lanes)]
            for row in (row for row in range(lanes) if not row & bit):
                a, b = rows[row], rows[row + bit]
                rows[row], rows[row + bit] = a.shuffle(b, low), a.shuffle(b, [i + bit for i in low])
        return rows

    def half_at(self, place: Pointer) -> Value:
        """One float16. From a table, it is broadcast without any of the vector units' time."""
        table = self.module.globals.get(HALVES_SYMBOL)
        table = table or ir.GlobalVariable(self.module, I8, HALVES_SYMBOL)
        bits = place.view("uint8").load(0, 2).reinterpret(16)
        return Pointer(self, table, "float32").load(bits.convert("zext", I64))

    def look_up(self, table: Sequence[int], indexes: Value) -> Value:
        """For each of 32 bytes below 16, that entry of a table of bytes."""
        entries = Value(self, ir.Constant(ir.VectorType(I8, 16), list(table)))
        if self.target.has("avx2"):
            twice = entries.shuffle(entries, range(32)).ir
            return Value(self, self.call("llvm.x86.avx2.pshuf.b", twice.type, twice, indexes.ir))
        if self.target.has("ssse3") or self.target.triple.startswith(("aarch64", "arm64")):
            name = "x86.ssse3.pshuf.b.128" if self.target.is_x86 else "aarch64.neon.tbl1.v16i8"
            halves = (indexes.part(first, 16).ir for first in (0, 16))
            found = (self.call(f"llvm.{name}", x.type, entries.ir, x) for x in halves)
            return self.join([Value(self, each) for each in found])
        chosen = indexes
        for index in range(16):
            chosen = self.select(indexes.equals(index), entries.shuffle(entries, [index]), chosen)
        return chosen

    def unify(self, *operands: Operand) -> list[Value]:
        """The operands at one type and width."""
        values = [each for each in operands if isinstance(each, Value)] or [self.value(operands[0])]
        element, lanes = values[0].element, max(value.lanes for value in values)
        number = float if values[0].is_real else int
        return [
            (each if isinstance(each, Value) else Value(self, element(number(each)))).splat(lanes)
            for each in operands
        ]

    def allocate(self, kind: Any, count: int = 1) -> Any:
        return self._entry.alloca(kind, count if count > 1 else None)

    def variable(self, initial: Operand, lanes: int | None = None) -> Variable:
        value = self.value(initial)
        return Variable(self, value.splat(lanes or value.lanes))

    def stack(self, count: int, dtype: str = "float32") -> Pointer:
        """Room for a few elements."""
        room = self.allocate(I64, count)
        room.align = 64  # a load waits long for a store that has straddled two cache lines
        return Pointer(self, self.builder.bitcast(room, ADDRESS), dtype)

    def select(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        choices = self.unify(if_true, if_false)
        lanes = max(condition.lanes, choices[0].lanes)
        return Value(self, self.builder.select(condition.ir, *(x.splat(lanes).ir for x in choices)))

    def minimum(self, left: Operand, right: Operand) -> Value:
        """`right` if either is NaN."""
        left, right = self.unify(left, right)
        return self.select(left < right, left, right)

    def maximum(self, left: Operand, right: Operand) -> Value:
        """`right` if either is NaN."""
        left, right = self.unify(left, right)
        return self.select(left > right, left, right)

    def sqrt(self, x: Value) -> Value:
        return self.intrinsic("sqrt", x)

    def absolute(self, x: Value) -> Value:
        return self.intrinsic("fabs", x)

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        """One of LLVM's floating-point functions. Those with no instruction call libm."""
        values = self.unify(*operands)
        first = values[0]
        suffix = (f"v{first.lanes}" if first.lanes > 1 else "") + first.element.intrinsic_name
        return Value(
            self, self.call(f"llvm.{name}.{suffix}", first.ir.type, *(x.ir for x in values))
        )

    def call(self, name: str, returns: Any, *arguments: Any) -> Any:
        """Calls an intrinsic or a function of the C library, with raw IR values."""
        kind = ir.FunctionType(returns, [argument.type for argument in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, kind, name)
        return self.builder.call(function, arguments)

    def run(
        self, kernel: Value, arguments: Pointer, start: Operand, stop: Operand, scratch: Pointer
    ) -> None:
        """Runs tasks of the kernel at an address, on this thread."""
        function = self.builder.inttoptr(kernel.ir, KERNEL_TYPE.as_pointer())
        bounds = self.value(start).ir, self.value(stop).ir
        self.builder.call(function, [arguments.ir, *bounds, scratch.ir])

    def pack(self, arguments: Sequence[Pointer | Value | int | float]) -> Pointer:
        """Arguments laid out as a kernel reads them."""
        words = self.stack(len(arguments), "int64")
        for index, argument in enumerate(arguments):
            word = argument.address if isinstance(argument, Pointer) else self.value(argument)
            words.store(
                index, word.convert("fpext", F64).convert("bitcast", I64) if word.is_real else word
            )
        return words

    # Control flow.

    def when(self, condition: Value) -> AbstractContextManager[None]:
        return self.builder.if_then(condition.ir)

    def either(self, condition: Value) -> AbstractContextManager[tuple[Any, Any]]:
        """Yields two context managers: for when the condition holds, and for when it does not."""
        return self.builder.if_else(condition.ir)

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A while loop."""
        body, after = self.function.append_basic_block(), self.function.append_basic_block()
        self.builder.cbranch(condition().ir, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.cbranch(condition().ir, body, after)
        self.builder.position_at_end(after)

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        index = self.variable(start)
        with self.repeat(lambda: index.get() < stop):
            yield index.get()
            index.add(step)

    def sweep(
        self, start: Operand, stop: Value, body: Callable[[Value, int], object], lanes: int = 0
    ) -> None:
        """Covers a range with `body(index, lanes)`: by whole vectors, then one by one."""
        lanes = lanes or self.lanes
        vectors_stop = stop - (stop - start) % lanes
        with self.loop(start, vectors_stop, lanes) as index:
            body(index, lanes)
        with self.loop(vectors_stop, stop) as index:
            body(index, 1)

    # Reductions.

    def fold(self, vector: Value, combine: Callable[[Value, Value], Value] = operator.add) -> Value:
        """Combines a vector's lanes into a scalar."""
        while vector.lanes > 1:
            half = vector.lanes // 2
            halves = (vector.shuffle(vector, range(first, first + half)) for first in (0, half))
            vector = combine(*halves)
        return vector

    def fold_each(self, vectors: Sequence[Value]) -> Value:
        """A lane for the sum of each of two or four vectors."""
        vectors, lanes = list(vectors), vectors[0].lanes
        count, bit = len(vectors), 1
        while len(vectors) > 1:
            low = [lane + (lanes - bit if lane & bit else 0) for lane in range(lanes)]
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [a.shuffle(b, low) + a.shuffle(b, [i + bit for i in low]) for a, b in pairs]
            bit *= 2
        (total,) = vectors
        while (half := total.lanes // 2) >= count:
            total = total.part(0, half) + total.part(half, half)
        return total

    def reduce(
        self,
        count: Value,
        term: Callable[[Value, int], Value],
        combine: Callable[[Value, Value], Value] = operator.add,
        initial: float = 0.0,
    ) -> Value:
        """Combines the float32 `term(index, lanes)` over a range that starts at 0."""
        totals = {lanes: self.variable(initial, lanes) for lanes in (1, self.lanes)}

        def body(index: Value, lanes: int) -> None:
            totals[lanes].set(combine(totals[lanes].get(), term(index, lanes)))

        self.sweep(0, count, body)
        return combine(self.fold(totals[self.lanes].get(), combine), totals[1].get())

    def to_real(self, integer: Value) -> Value:
        return integer.convert("sitofp", F32)

    def nearest_integer(self, real: Value) -> Value:
        """As an int32, for magnitudes below 2**22: the sum has it in its low bits."""
        return self.bits(real + 1.5 * 2**23) - 0x4B400000

    def bits(self, real: Value) -> Value:
        """A float32's bits, as an int32."""
        return real.convert("bitcast", I32)

    def from_bits(self, bits: Value) -> Value:
        return bits.convert("bitcast", F32)
