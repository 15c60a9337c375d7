"""Reduced precision: activations rounded to 16 or 8 bits, and the instructions that use them.

A rounded row is made of 32-bit words, in one of three ways.

- PAIRS: each word is two bfloat16 values.
- BYTES: each run of 32 values is a record: eight words of levels, their scale, the sum of the
  values that share each of the weights' minimums, and offsets. The instruction takes the weights'
  levels unsigned, and the offsets undo what their zero then adds.
- SHORTS: each block of the depth is a scale, then two int16 levels in each word. The weights are
  rounded likewise as they are packed. Both are scaled to a Euclidean length of 32,767, so that no
  sum of their products can overflow.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from .._encodings import BLOCKS, READERS, RUN, EncodedRun
from .._threads._launch import NativeStep, launch
from ..jit._target import Target

if TYPE_CHECKING:
    from ..jit._code import Code
    from ..jit._values import Pointer, Value

LEVEL_WORDS = RUN // 4
SCALE, SUMS, OFFSETS = LEVEL_WORDS, LEVEL_WORDS + 1, LEVEL_WORDS + 3  # in a record
PAIRS, BYTES, SHORTS = "pairs", "bytes", "shorts"
MAX_SHORTS = 768  # in a block


def _has_byte_dots(target: Target) -> bool:
    return target.has("avx512vnni") or target.has("avxvnni")


def choose_rounding(kind: str, target: Target, *, transposed: bool, streaming: bool) -> str:
    """The rounding, if any, that makes a product with such weights faster on this processor."""
    if transposed and kind == "bfloat16" and target.has("avx512bf16"):
        return PAIRS
    has_levels = kind in READERS and READERS[kind].has_levels
    if has_levels and (_has_byte_dots(target) or (streaming and target.has("avx2"))):
        return BYTES
    has_short_dots = target.has({8: "avx2", 16: "avx512bw"}.get(target.lanes, "none"))
    return SHORTS if has_short_dots and not streaming else ""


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


def _short_products(left: Value, right: Value) -> Value:
    """For each int32 lane, the products of its two halves with two others."""
    name = "llvm.x86.avx512.pmaddw.d.512" if left.lanes == 16 else "llvm.x86.avx2.pmadd.wd"
    halves = (each.reinterpret(16).ir for each in (left, right))
    return left.like(left.code.call(name, left.ir.type, *halves))


def add_short_products(total: Value, left: Value, right: Value) -> Value:
    return total + _short_products(left, right)


def run_products(run: EncodedRun, levels: Value, offsets: Value) -> Value:
    """Eight sums that together are the dot product of a run's levels with a record's."""
    code, unsigned, signed = levels.code, run.levels, levels.reinterpret(8)
    if _has_byte_dots(code.target):
        return add_byte_products(offsets, unsigned.reinterpret(32), levels)
    if is_wide := run.zero == 128:  # pairs of such products would overflow 16 bits
        weights, kind = unsigned - 128, signed.ir.type
        unsigned = code.select(weights < 0, -weights, weights)
        signed = signed.like(code.call("llvm.x86.avx2.psign.b", kind, signed.ir, weights.ir))
    kind = levels.reinterpret(16).ir.type
    pairs = levels.like(code.call("llvm.x86.avx2.pmadd.ub.sw", kind, unsigned.ir, signed.ir))
    dots = _short_products(pairs.reinterpret(32), code.vector([0x10001] * LEVEL_WORDS))
    return dots if is_wide or not run.zero else dots + offsets


def short_scale(squares: Value) -> Value:
    """What one level is worth, given the sum of a block's squares. NaN and infinity stay."""
    return squares.code.maximum(1e-16, squares.code.sqrt(squares)) * (1 / 32766)


def offset_count(encoding: str, *, streaming: bool) -> int:
    """A kernel starts each integer sum from an offset: one for each lane, or for each scale."""
    return LEVEL_WORDS if streaming else READERS[encoding].scales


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
        while levels.lanes > offsets:
            even, odd = (levels.shuffle(levels, range(first, levels.lanes, 2)) for first in (0, 1))
            levels = even + odd
        record.view("int32").store(OFFSETS, levels * -zero)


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


def launch_rounding(
    x: np.ndarray, rounding: str, kind: str, *, streaming: bool
) -> tuple[NativeStep, np.ndarray]:
    """A step that rounds contiguous rows of whole runs, and the array that it fills."""
    rows, depth = x.shape
    if rounding == PAIRS:
        kernel, sizes, words = (_emit_pairs,), [depth], depth // 2
    elif rounding == SHORTS:
        block = block_depth(depth, unit_depth(kind), MAX_SHORTS)
        words = depth // 2 + -(-depth // block)
        kernel, sizes = (_emit_shorts,), [depth, block, words]
    else:
        encoding, offsets = READERS[kind], offset_count(kind, streaming=streaming)
        kernel = (_emit_records, encoding.zero, encoding.scales * encoding.has_minimum, offsets)
        sizes, words = [depth // RUN], depth // RUN * (OFFSETS + offsets)
    out = np.empty((rows, words), np.float32)
    return launch(kernel, [*sizes, x, out], tasks=rows, work=2 * x.size, writes=out), out
