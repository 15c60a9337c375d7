"""Numbers and pointers of a kernel being written. Using their operators emits LLVM IR."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from llvmlite import ir

if TYPE_CHECKING:
    from ._code import Code

Operand: TypeAlias = "Value | int | float"

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
ADDRESS, VOID = I8.as_pointer(), ir.VoidType()
_STORED = {  # dtype: (type in memory, bytes)
    "uint8": (I8, 1),
    "int32": (I32, 4),
    "int64": (I64, 8),
    "bfloat16": (I16, 2),
    "float16": (I16, 2),
    "float32": (F32, 4),
    "float64": (F64, 8),
}


def vector_of(element: Any, lanes: int) -> Any:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _arithmetic(integer: str, real: str = "", *, reflected: bool = False) -> Any:
    def operate(self: Value, other: Operand) -> Value:
        left, right = self.code.unify(*((other, self) if reflected else (self, other)))
        emit = getattr(self.code.builder, real if left.is_real else integer)
        flags = ["contract"] if left.is_real else []  # allows fused multiply-add, and nothing else
        return Value(self.code, emit(left.ir, right.ir, flags=flags))

    return operate


def _comparison(symbol: str) -> Any:
    def compare(self: Value, other: Operand) -> Value:
        left, right = self.code.unify(self, other)
        builder = self.code.builder
        real = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        emit = real if left.is_real else builder.icmp_signed
        return Value(self.code, emit(symbol, left.ir, right.ir))

    return compare


class Value:
    """A scalar or a vector. Scalars and Python numbers broadcast; integers are signed."""

    def __init__(self, code: Code, value: Any) -> None:
        self.code, self.ir = code, value
        is_vector = isinstance(value.type, ir.VectorType)
        self.lanes: int = value.type.count if is_vector else 1
        self.element: Any = value.type.element if is_vector else value.type
        self.is_real = not isinstance(self.element, ir.IntType)

    __add__, __radd__ = _arithmetic("add", "fadd"), _arithmetic("add", "fadd", reflected=True)
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", reflected=True)
    __mul__, __rmul__ = _arithmetic("mul", "fmul"), _arithmetic("mul", "fmul", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", reflected=True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")  # of non-negative integers
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lt__, __le__, __gt__, __ge__ = (_comparison(symbol) for symbol in ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")

    def __neg__(self) -> Value:
        return Value(self.code, self.code.builder.fneg(self.ir)) if self.is_real else 0 - self

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is known only when it runs; use code.when or code.select")

    def convert(self, instruction: str, element: Any) -> Value:
        """Applies one of LLVM's casts, such as "bitcast" or "sitofp", to each lane."""
        emit = getattr(self.code.builder, instruction)
        return Value(self.code, emit(self.ir, vector_of(element, self.lanes)))

    def like(self, value: Any) -> Value:
        """Wraps what a raw call returned."""
        return Value(self.code, value)

    def extend(self, bits: int = 32) -> Value:
        """Signed integers as wider ones."""
        return self.convert("sext", ir.IntType(bits))

    def truncate(self, bits: int) -> Value:
        return self.convert("trunc", ir.IntType(bits))

    def reinterpret(self, bits: int) -> Value:
        """The same bits, as integers of another width."""
        kind = vector_of(ir.IntType(bits), self.lanes * self.element.width // bits)
        return Value(self.code, self.code.builder.bitcast(self.ir, kind))

    def widen_half(self) -> Value:
        """The bits of float16 values, as float32."""
        if self.code.target.converts_halves:
            return self.convert("bitcast", ir.HalfType()).convert("fpext", F32)
        # Without the instruction, LLVM would call a compiler runtime that may not be loaded.
        wide = self.convert("zext", I32)
        shifted = (wide & 0x7FFF) << 13
        finite = (shifted.convert("bitcast", F32) * 2.0**112).convert("bitcast", I32)
        magnitude = self.code.select(shifted >= 0x7C00 << 13, shifted | 0x7F800000, finite)
        return (magnitude | (wide & 0x8000) << 16).convert("bitcast", F32)

    def pinned(self) -> Value:
        """This integer or x86 vector, computed here and now. LLVM otherwise moves the arithmetic
        of addresses into loops, and regroups integer sums until the registers run out."""
        kind, place = ir.FunctionType(self.ir.type, [self.ir.type]), "v" if self.lanes > 1 else "r"
        return self.like(
            self.code.builder.asm(kind, "", f"={place},0", [self.ir], side_effect=True)
        )

    def part(self, start: int, lanes: int) -> Value:
        return self.shuffle(self, range(start, start + lanes))

    def splat(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        blank = ir.Constant(ir.VectorType(self.element, lanes), ir.Undefined)
        first = Value(self.code, self.code.builder.insert_element(blank, self.ir, I32(0)))
        return first.shuffle(first, [0] * lanes)

    def shuffle(self, other: Value, picks: Sequence[int]) -> Value:
        """The chosen lanes of this vector followed by `other`."""
        builder = self.code.builder
        if len(picks) == 1:
            source = self if picks[0] < self.lanes else other
            return Value(self.code, builder.extract_element(source.ir, I32(picks[0] % self.lanes)))
        mask = ir.Constant(ir.VectorType(I32, len(picks)), list(picks))
        return Value(self.code, builder.shuffle_vector(self.ir, other.ir, mask))


class Variable:
    """A value that loops and branches may replace."""

    def __init__(self, code: Code, initial: Value) -> None:
        self.code, self._initial = code, initial
        self._slot = code.allocate(initial.ir.type)
        self.set(initial)

    def get(self) -> Value:
        return Value(self.code, self.code.builder.load(self._slot))

    def set(self, value: Operand) -> None:
        self.code.builder.store(self.code.unify(self._initial, value)[1].ir, self._slot)

    def add(self, value: Operand) -> None:
        self.set(self.get() + value)


class Pointer:
    """The address of elements of one dtype, at any alignment. Offsets count elements."""

    def __init__(self, code: Code, address: Any, dtype: str) -> None:
        self.code, self.ir, self.dtype = code, address, dtype
        self._stored, self.itemsize = _STORED[dtype]

    def __add__(self, offset: Operand) -> Pointer:
        distance = self.code.value(offset * self.itemsize)
        return Pointer(self.code, self.code.builder.gep(self.ir, [distance.ir]), self.dtype)

    def advance_unless_null(self, offset: Operand) -> Pointer:
        moved = self.code.select(self.address.equals(0), 0, (self + offset).address)
        return self.code.at(moved, self.dtype)

    def rows(self, count: int, stride: Operand, existing: Value) -> list[Pointer]:
        """`count` rows from here. The last of those that exist stands in for any that do not."""
        later = (self.code.minimum(row, existing - 1) * stride for row in range(1, count))
        return [self, *(self + offset for offset in later)]

    def pinned(self) -> Pointer:
        return self.code.at(self.address.pinned(), self.dtype)

    def view(self, dtype: str) -> Pointer:
        return Pointer(self.code, self.ir, dtype)

    @property
    def address(self) -> Value:
        return Value(self.code, self.code.builder.ptrtoint(self.ir, I64))

    def typed(self, lanes: int = 1) -> Any:
        return self.code.builder.bitcast(self.ir, vector_of(self._stored, lanes).as_pointer())

    def load(self, offset: Operand = 0, lanes: int = 1) -> Value:
        """Consecutive elements. The 16-bit floats arrive as float32."""
        stored = Value(self.code, self.code.builder.load((self + offset).typed(lanes), align=1))
        if self.dtype == "bfloat16":
            return (stored.convert("zext", I32) << 16).convert("bitcast", F32)
        return stored.widen_half() if self.dtype == "float16" else stored

    def store(self, offset: Operand, value: Value) -> None:
        """Float32 values are rounded to the nearest, if the elements are 16-bit floats."""
        if self.dtype == "bfloat16":
            bits = self.code.bits(value)
            nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            value = self.code.select(value.differs(value), 0x7FC0, nearest).truncate(16)
        elif self.dtype == "float16":
            value = self._narrow_to_half(value)
        self.code.builder.store(value.ir, (self + offset).typed(value.lanes), align=1)

    def prefetch(self, offset: Operand, *, level: int = 1) -> None:
        """Asks for a line in that level of the cache. Any address is allowed."""
        address = (self + offset).ir
        self.code.call("llvm.prefetch.p0", VOID, address, I32(0), I32(4 - level), I32(1))

    def prefetch_stream(self, offset: Operand, count: int) -> None:
        """Asks for `count` elements, for the second level: the first has few slots for misses."""
        for line in range(0, count, 64 // self.itemsize):
            self.prefetch(offset + line, level=2)

    def _narrow_to_half(self, value: Value) -> Value:
        code = self.code
        if code.target.converts_halves:
            return value.convert("fptrunc", ir.HalfType()).convert("bitcast", I16)
        size = code.minimum(65536.0, code.absolute(value))  # which becomes infinity
        bits = code.bits(size)
        normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13
        subnormal = code.bits(size + 0.5) & 0x7FF  # the sum's last place is a subnormal's
        magnitude = code.select(size < 2.0**-14, subnormal, normal)
        signed = magnitude | code.bits(value) >> 16 & 0x8000
        return code.select(value.differs(value), 0x7E00, signed).truncate(16)
