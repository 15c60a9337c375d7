"""Reduced precision: activations rounded to bfloat16 or int8, and the instructions that use them.

A rounded row is made of 32-bit words. In bfloat16, each is a pair of values. In int8, each run of
32 values is a record: eight words of levels, their scale, the sum of the values, and offsets. The
instruction takes the weights' levels unsigned, and the offsets undo what their zero then adds.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from .._encodings import READERS, RUN
from .._threads._launch import NativeStep, launch
from ..jit._target import Target

if TYPE_CHECKING:
    from ..jit._code import Code
    from ..jit._values import Value

LEVEL_WORDS = RUN // 4
SCALE, SUM, OFFSETS = range(LEVEL_WORDS, LEVEL_WORDS + 3)  # where they are in a record


def can_round_for(kind: str, target: Target) -> bool:
    """Whether the processor has a dot instruction for weights of this type."""
    if kind == "bfloat16":
        return target.has("avx512bf16")
    return kind in READERS and (target.has("avx512vnni") or target.has("avxvnni"))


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


def offset_count(encoding: str, *, streaming: bool) -> int:
    """A kernel starts each integer sum from an offset: one for each lane, or for each scale."""
    return LEVEL_WORDS if streaming else READERS[encoding].scales


def _emit_pairs(code: Code) -> None:
    width, x, out = code.integer(), code.pointer(), code.pointer("bfloat16")
    with code.loop(code.start * width, code.stop * width, RUN) as index:
        out.store(index, x.load(index, RUN))


def _emit_records(code: Code, zero: int, offsets: int) -> None:
    runs, x, out = code.integer(), code.pointer(), code.pointer()
    with code.loop(code.start * runs, code.stop * runs) as index:
        values, record = x.load(index * RUN, RUN), out + index * (OFFSETS + offsets)
        # Compared as integers, so that a NaN wins and reaches the result.
        top = code.from_bits(code.fold(code.bits(code.absolute(values)), code.maximum))
        levels = code.nearest_integer(values * (127.0 / code.maximum(top, 1e-30)))
        record.view("uint8").store(0, levels.truncate(8))
        record.store(SCALE, top * (1 / 127))
        record.store(SUM, code.to_real(code.fold(levels)) * top * (1 / 127))
        while levels.lanes > offsets:
            even, odd = (levels.shuffle(levels, range(first, levels.lanes, 2)) for first in (0, 1))
            levels = even + odd
        record.view("int32").store(OFFSETS, levels * -zero)


def launch_rounding(x: np.ndarray, kind: str, *, streaming: bool) -> tuple[NativeStep, np.ndarray]:
    """A step that rounds contiguous rows of whole runs, and the array that it fills."""
    rows, depth = x.shape
    if kind == "bfloat16":
        kernel, size, words = (_emit_pairs,), depth, depth // 2
    else:
        offsets, size = offset_count(kind, streaming=streaming), depth // RUN
        kernel, words = (_emit_records, READERS[kind].zero, offsets), size * (OFFSETS + offsets)
    out = np.empty((rows, words), np.float32)
    return launch(kernel, [size, x, out], tasks=rows, work=2 * x.size, writes=out), out
