"""Activations as narrow numbers, and the instructions that multiply those quickly.

A rounded row is made of 32-bit words, in one of these ways.

- PAIRS: each word is two bfloat16 values.
- BYTES: each run of 32 values is a record: eight words of levels, their scale, the sum of the
  values that share each of the weights' minimums, and offsets. The instruction takes the weights'
  levels unsigned, and the offsets undo what their zero then adds.
- ONE_BYTE, THREE_BYTES: the same for a few rows, with VNNI. A record has the digits of 32 values in
  base 256, highest first, and an offset for each word. The records' scales follow, then the sums.
  Three digits are within 2**-22 of the run's largest value, so they serve full precision.
- SHORTS: each block of the depth is a scale, then two int16 levels in each word. The weights are
  rounded likewise as they are packed. Both are scaled to a Euclidean length of 32,767, so that no
  sum of their products can overflow.
- ONE_DIGIT, TWO_DIGITS: for a single row and quantized weights, on AVX2. The row's scale is
  followed by a record for each run: its even and its odd values as int16, and what that rounding
  left over as a second digit. Last come the sums that minimums need. Two digits are within 2**-29
  of the row's largest value. Float32's own sums lose as much, so they serve full precision.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from .._encodings import BLOCKS, READERS, RUN
from .._threads._launch import NativeStep, data_address, launch
from ..jit._target import Target

if TYPE_CHECKING:
    from ..jit._code import Code
    from ..jit._values import Pointer, Value

LEVEL_WORDS = RUN // 4
SCALE, SUMS, OFFSETS = LEVEL_WORDS, LEVEL_WORDS + 1, LEVEL_WORDS + 3  # in a record
PAIRS, BYTES, SHORTS = "pairs", "bytes", "shorts"
ONE_DIGIT, TWO_DIGITS = "one digit", "two digits"
DIGITS = {ONE_DIGIT: 1, TWO_DIGITS: 2}
ONE_BYTE, THREE_BYTES = "one byte", "three bytes"
BYTE_DIGITS = {ONE_BYTE: 1, THREE_BYTES: 3}
DIGIT_BASE = 2**15 - 2
MAX_SHORTS = 768  # in a block


def choose_rounding(
    kind: str, target: Target, *, transposed: bool, streamed_rows: int, reduced: bool
) -> str:
    """What, if anything, makes such a product faster. `streamed_rows` is 0 for a blocked one."""
    has_levels = kind in READERS and READERS[kind].has_levels
    if has_levels and (target.has("avx512vnni") or target.has("avxvnni")):
        if reduced:
            return ONE_BYTE if streamed_rows else BYTES
        if streamed_rows == 1 and target.lanes == 16:
            return THREE_BYTES
    if reduced and kind == "bfloat16" and target.has("avx512bf16"):
        # One row waits for memory either way. Only packing pairs the values of a column.
        return PAIRS if not streamed_rows or (transposed and streamed_rows > 1) else ""
    if streamed_rows == 1 and has_levels and target.lanes == 8 and target.has("avx2"):
        return ONE_DIGIT if reduced else TWO_DIGITS
    has_short_dots = target.has({8: "avx2", 16: "avx512bw"}.get(target.lanes, "none"))
    return SHORTS if reduced and has_short_dots and not streamed_rows else ""


def block_depth(depth: Any, unit: int, most: int) -> Any:
    """The depth of the fewest blocks of about one size, in whole units. It may be a kernel's."""
    units = (depth + unit - 1) // unit
    blocks = (units + most // unit - 1) // (most // unit)
    return (units + blocks - 1) // blocks * unit


def unit_depth(kind: str) -> int:
    return BLOCKS[kind][0] if kind in BLOCKS else RUN


def add_pair_products(total: Value, left: Value, right: Value) -> Value:
    """Adds to each float32 lane the products of two bfloat16 values with two others."""
    name, code = f"llvm.x86.avx512bf16.dpbf16ps.{32 * total.lanes}", total.code
    return total.like(
        code.call(name, total.ir.type, total.ir, *(code.bits(x).ir for x in (left, right)))
    )


def add_byte_products(total: Value, unsigned: Value, signed: Value) -> Value:
    """Adds to each int32 lane the products of four bytes with four others."""
    name = f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}"  # AVX-VNNI answers to it too
    return total.like(total.code.call(name, total.ir.type, total.ir, unsigned.ir, signed.ir))


def short_products(left: Value, right: Value) -> Value:
    """For each int32 lane, the products of its two halves with two others."""
    name = "llvm.x86.avx512.pmaddw.d.512" if left.lanes == 16 else "llvm.x86.avx2.pmadd.wd"
    halves = (each.reinterpret(16).ir for each in (left, right))
    return left.like(left.code.call(name, left.ir.type, *halves))


def add_short_products(total: Value, left: Value, right: Value) -> Value:
    return (total + short_products(left, right)).pinned()


def short_scale(squares: Value) -> Value:
    """What one level is worth, given the sum of a block's squares. NaN and infinity stay."""
    return squares.code.maximum(1e-16, squares.code.sqrt(squares)) * (1 / 32766)


def _emit_pairs(code: Code) -> None:
    width, x, out = code.integer(), code.pointer(), code.pointer("bfloat16")
    with code.loop(code.start * width, code.stop * width, RUN) as index:
        out.store(index, x.load(index, RUN))


def _emit_records(code: Code, zero: int, sums: int, offsets: int) -> None:
    runs, x, out = code.integer(), code.pointer(), code.pointer()
    with code.loop(code.start * runs, code.stop * runs) as index:
        values, record = x.load(index * RUN, RUN), out + index * (OFFSETS + offsets)
        # Compared as integers, so that a NaN wins and reaches the result.
        top = code.from_bits(code.fold(code.bits(code.absolute(values)), code.maximum))
        levels = code.nearest_integer(values * (127.0 / code.maximum(top, 1e-30)))
        record.view("uint8").store(0, levels.truncate(8))
        record.store(SCALE, top * (1 / 127))
        for part in range(sums):
            total = code.fold(levels.part(part * RUN // sums, RUN // sums))
            record.store(SUMS + part, code.to_real(total) * top * (1 / 127))
        record.view("int32").store(OFFSETS, _sums_of_neighbours(levels, offsets) * -zero)


def _sums_of_neighbours(levels: Value, count: int) -> Value:
    while levels.lanes > count:
        even, odd = (levels.shuffle(levels, range(first, levels.lanes, 2)) for first in (0, 1))
        levels = even + odd
    return levels


def _emit_byte_digits(code: Code, digits: int, zero: int, sums: int) -> None:
    """The most that a value becomes leaves room in 32 bits for four products with weights."""
    (runs, stride), (rows, results) = code.integers(2), code.pointers(2)
    size, most = (digits + 1) * LEVEL_WORDS, 127.0 if digits == 1 else 2.0**22 - 2
    with code.loop(code.start, code.stop) as row, code.loop(0, runs) as run:
        values, out = rows.load((row * runs + run) * RUN, RUN), results + row * stride
        top = code.from_bits(code.fold(code.bits(code.absolute(values)), code.maximum))
        rest = levels = code.nearest_integer(values * (most / code.maximum(top, 1e-30)))
        record, scale = out.view("int32") + run * size, top * (1 / most)
        for digit in reversed(range(digits)):
            record.store(digit * LEVEL_WORDS, rest.truncate(8).reinterpret(32))
            rest = rest + 128 >> 8  # a digit is signed, so it may have borrowed
        record.store(digits * LEVEL_WORDS, _sums_of_neighbours(levels, LEVEL_WORDS) * -zero)
        out.store(runs * size + run, scale)
        if sums:
            totals = code.to_real(_sums_of_neighbours(levels, sums)) * scale
            out.store(runs * (size + 1) + run * sums, totals)


def _emit_shorts(code: Code) -> None:
    (depth, block, stride), (rows, results) = code.integers(3), code.pointers(2)

    def round_block(x: Pointer, count: Value, out: Pointer) -> None:
        squares = code.variable(0.0, RUN)
        with code.loop(0, count, RUN) as at:
            squares.add(x.load(at, RUN) * x.load(at, RUN))
        out.store(0, scale := short_scale(code.fold(squares.get())))
        factor = 1.0 / scale
        with code.loop(0, count, RUN) as at:
            levels = code.nearest_integer(x.load(at, RUN) * factor).truncate(16)
            out.view("int32").store(1 + at // 2, levels.reinterpret(32))

    with code.loop(code.start, code.stop) as row, code.loop(0, depth, block) as k:
        out = results + (row * stride + k // 2 + k // block)
        round_block(rows + (row * depth + k), code.minimum(depth - k, block), out)


def _emit_digits(code: Code, digits: int, sums: int) -> None:
    """Weights meet these multiplied by 256, so a digit has 15 bits: four products then fit 32."""
    (depth, stride), (rows, results) = code.integers(2), code.pointers(2)
    words, order = digits * RUN // 2, [*range(0, RUN, 2), *range(1, RUN, 2)]
    with code.loop(code.start, code.stop) as row:
        x, out = rows + row * depth, results + row * stride
        tops = code.variable(code.bits(code.value(2.0**-100)), RUN)
        with code.loop(0, depth, RUN) as at:  # compared as integers, so that a NaN wins
            tops.set(code.maximum(tops.get(), code.bits(code.absolute(x.load(at, RUN)))))
        # A power of two scales exactly. The margin keeps the largest from rounding up to 2**14.
        top = code.fold(tops.get(), code.maximum)
        power = code.from_bits(code.minimum(top + 0x400, 0x7F7FFFFF) & 0x7F800000)
        out.store(0, code.select(top < 0x7F800000, power * 2.0**-21, math.nan))
        factor = 2.0**13 / power
        with code.loop(0, depth // RUN) as run:
            values, record = x.load(run * RUN, RUN) * factor, out + (LEVEL_WORDS + run * words)
            rest = values.shuffle(values, order)
            for digit in range(digits):
                levels = code.nearest_integer(rest)
                record.view("int32").store(digit * RUN // 2, levels.truncate(16).reinterpret(32))
                rest = (rest - code.to_real(levels)) * float(DIGIT_BASE)
            for part in range(sums):
                total = code.fold(values.part(part * RUN // sums, RUN // sums)) * 256.0
                out.store(LEVEL_WORDS + depth // RUN * words + run * sums + part, total)


def launch_rounding(x: np.ndarray, rounding: str, kind: str) -> tuple[NativeStep, np.ndarray]:
    """A step that rounds contiguous rows of whole runs, and the array that it fills."""
    rows, depth = x.shape
    if rounding == PAIRS:
        kernel, sizes, words = (_emit_pairs,), [depth], depth // 2
    elif rounding == SHORTS:
        block = block_depth(depth, unit_depth(kind), MAX_SHORTS)
        words = depth // 2 + -(-depth // block)
        kernel, sizes = (_emit_shorts,), [depth, block, words]
    elif rounding in DIGITS:
        digits, sums = DIGITS[rounding], READERS[kind].scales * READERS[kind].has_minimum
        words = LEVEL_WORDS + depth // RUN * (digits * RUN // 2 + sums)
        kernel, sizes = (_emit_digits, digits, sums), [depth, words]
    elif rounding in BYTE_DIGITS:
        digits, sums = BYTE_DIGITS[rounding], READERS[kind].scales * READERS[kind].has_minimum
        words = -(-depth // RUN * ((digits + 1) * LEVEL_WORDS + 1 + sums) // 16) * 16
        kernel, sizes = (_emit_byte_digits, digits, READERS[kind].zero, sums), [depth // RUN, words]
    else:
        encoding, offsets = READERS[kind], READERS[kind].scales
        kernel = (_emit_records, encoding.zero, encoding.scales * encoding.has_minimum, offsets)
        sizes, words = [depth // RUN], depth // RUN * (OFFSETS + offsets)
    spare = np.empty(rows * words + 16, np.float32)  # so that no vector straddles two cache lines
    out = spare[-data_address(spare) % 64 // 4 :][: rows * words].reshape(rows, words)
    return launch(kernel, [*sizes, x, out], tasks=rows, work=2 * x.size, writes=out), out
