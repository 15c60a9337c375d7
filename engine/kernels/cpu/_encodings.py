"""Reads quantized rows where they lie, a run of 32 values at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ..._ops import ENCODINGS

if TYPE_CHECKING:
    from .jit._code import Code
    from .jit._values import Operand, Pointer, Value

RUN = 32
BLOCKS = ENCODINGS | {"FP8": (RUN, RUN), "MXFP4_SPLIT": (RUN, 16)}  # their values and bytes

_IQ4_LEVELS = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
_FP4_LEVELS = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]  # doubled, to be whole


class StoredRow(NamedTuple):
    """A row of a matrix, or the rest of one."""

    start: Pointer
    scales: Any = None  # where they lie apart: those of the whole row
    skipped: Any = 0  # the values before `start`
    shift: Any = 0  # from a value's position to its scale's


class EncodedRun(NamedTuple):
    """Each value is `(level - zero) * scale + minimum`."""

    levels: Value  # unsigned bytes, or the bits of float16 values
    zero: int
    scales: Sequence[Value]  # one for the run, or one for each half
    minimums: Sequence[Value] = ()  # one for each scale, or none

    def unscaled(self, start: int, lanes: int) -> Value:
        """Some of the values before their scale and minimum, as float32."""
        if self.levels.element.width == 16:
            return self.levels.part(start, lanes).widen_half()
        signed = (self.levels - self.zero).part(start, lanes)
        return self.levels.code.to_real(signed.extend())

    def values(self, start: int, lanes: int) -> Value:
        part = start * len(self.scales) // RUN
        scaled = self.unscaled(start, lanes) * self.scales[part]
        return scaled + self.minimums[part] if self.minimums else scaled


def _half(block: Pointer, at: int) -> Value:
    return block.code.half_at(block + at)


def _in_memory(vector: Value) -> Pointer:
    """A lane is broadcast from memory for nothing, and from a register at a shuffle's cost."""
    code = vector.code
    place = code.at(code.stack(vector.lanes).address)  # hidden from the optimizer
    place.store(0, vector)
    return place


def _nibbles(at: Pointer) -> Value:
    """The low halves of sixteen bytes, then their high halves."""
    packed = at.load(0, 16)
    return packed.shuffle(packed >> 4, range(RUN)) & 15


def _two_bits(at: Pointer, run: int) -> Value:
    return at.load(run // 4 * RUN, RUN) >> run % 4 * 2 & 3


def _picked(packed: Value, places: Sequence[int], shifts: Sequence[int], mask: int) -> Value:
    """A field of each of some bytes, as int32."""
    return packed.shuffle(packed, places).extend() >> packed.code.vector(shifts) & mask


def _q8_0(block: Pointer) -> Iterator[EncodedRun]:
    yield EncodedRun(block.load(2, RUN) ^ -128, 128, [_half(block, 0)])


def _small_block(block: Pointer, *, bits: int, has_minimum: bool) -> Iterator[EncodedRun]:
    header = 4 if has_minimum else 2
    levels = _nibbles(block + header + (4 if bits == 5 else 0))
    if bits == 5:
        is_high = (block + header).view("int32").load().reinterpret(bits=1)
        levels = block.code.select(is_high, levels | 16, levels)
    if has_minimum:
        yield EncodedRun(levels, 0, [_half(block, 0)], [_half(block, 2)])
    else:
        yield EncodedRun(levels, 1 << bits - 1, [_half(block, 0)])


def _q2_k(block: Pointer) -> Iterator[EncodedRun]:
    code, packed = block.code, block.load(0, 16).extend()
    scales = _in_memory(code.to_real(packed & 15) * _half(block, 80))
    minimums = _in_memory(code.to_real(packed >> 4 & 15) * -_half(block, 82))
    for run in range(8):
        factors = ([each.load(2 * run), each.load(2 * run + 1)] for each in (scales, minimums))
        yield EncodedRun(_two_bits(block + 16, run), 0, *factors)


def _q3_k(block: Pointer) -> Iterator[EncodedRun]:
    packed, parts = block.load(94, 16), range(16)  # which ends where the block does
    low = _picked(packed, [2 + i % 8 for i in parts], [i // 8 * 4 for i in parts], 15)
    high = _picked(packed, [10 + i % 4 for i in parts], [i // 4 * 2 for i in parts], 3)
    scales = _in_memory(block.code.to_real((low | high << 4) - 32) * _half(block, 108))
    for run in range(8):
        levels = _two_bits(block + 32, run) | (block.load(0, RUN) >> run & 1) << 2
        yield EncodedRun(levels, 4, [scales.load(2 * run), scales.load(2 * run + 1)])


def _q4_k_or_q5_k(block: Pointer, *, bits: int) -> Iterator[EncodedRun]:
    # Eight 6-bit scales, then eight minimums. The first four of each have a byte; the last four
    # have a nibble, and their top bits in what those bytes have spare.
    code, packed = block.code, block.load(4, 16)

    def quads(*firsts: int) -> Value:
        return packed.shuffle(packed, [first + i for first in firsts for i in range(4)]).extend()

    def constants(*values: int) -> Value:
        return code.vector([value for value in values for _ in range(4)])

    low = quads(0, 8, 4, 8) >> constants(0, 0, 0, 4) & constants(63, 15, 63, 15)
    fields = low | quads(0, 0, 4, 4) >> 2 & constants(0, 48, 0, 48)
    units = _half(block, 0).splat(8).shuffle((-_half(block, 2)).splat(8), range(16))
    factors = _in_memory(code.to_real(fields) * units)
    for run in range(8):
        levels = block.load((48 if bits == 5 else 16) + run // 2 * RUN, RUN) >> run % 2 * 4 & 15
        if bits == 5:
            levels = levels | (block.load(16, RUN) >> run & 1) << 4
        yield EncodedRun(levels, 0, [factors.load(run)], [factors.load(8 + run)])


def _q6_k(block: Pointer) -> Iterator[EncodedRun]:
    scales = _in_memory(block.code.to_real(block.load(192, 16).extend()) * _half(block, 208))
    for run in range(8):
        half, quarter = divmod(run, 4)
        low = block.load((2 * half + quarter % 2) * RUN, RUN) >> quarter // 2 * 4 & 15
        high = _two_bits(block + 128, run)
        yield EncodedRun(low | high << 4, 32, [scales.load(2 * run), scales.load(2 * run + 1)])


def _iq4_run(at: Pointer, scale: Value) -> EncodedRun:
    return EncodedRun(at.code.look_up(_IQ4_LEVELS, _nibbles(at)) ^ -128, 128, [scale])


def _iq4_nl(block: Pointer) -> Iterator[EncodedRun]:
    yield _iq4_run(block + 2, _half(block, 0))


def _iq4_xs(block: Pointer) -> Iterator[EncodedRun]:
    packed, runs = block.load(0, 8), range(8)
    low = _picked(packed, [4 + i // 2 for i in runs], [i % 2 * 4 for i in runs], 15)
    high = _picked(packed, [2 + i // 4 for i in runs], [i % 4 * 2 for i in runs], 3)
    scales = _in_memory(block.code.to_real((low | high << 4) - 32) * _half(block, 0))
    for run in runs:
        yield _iq4_run(block + (8 + 16 * run), scales.load(run))


def _fp4_run(codes: Value, exponent: Value) -> EncodedRun:
    """The scale is 2 ** (exponent - 128), whose two lowest values are subnormal."""
    code, exponent = codes.code, exponent.extend() & 255
    bits = code.select(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23)
    levels = code.look_up([level + 12 for level in _FP4_LEVELS], codes)
    return EncodedRun(levels, 12, [code.from_bits(bits)])


def _mxfp4(block: Pointer) -> Iterator[EncodedRun]:
    yield _fp4_run(_nibbles(block + 1), block.load())


def _mxfp4_split(block: Pointer, exponent: Value) -> Iterator[EncodedRun]:
    pairs = block.load(0, 16).extend(16)
    yield _fp4_run((pairs & 15 | (pairs & 240) << 4).reinterpret(8), exponent)


def _fp8(block: Pointer, scale: Value) -> Iterator[EncodedRun]:
    # Moved into a float16, each has 1/256 of its value. Only NaN's bits carry into the top one.
    halves = block.load(0, RUN).extend(16) << 7 & ~0x4000
    yield EncodedRun(halves | (halves + 0x80) & 0x4000, 0, [scale * 256.0])


class Encoding(NamedTuple):
    read: Callable[..., Iterator[EncodedRun]]  # takes a block, and its scale if that lies apart
    zero: int
    scales: int = 1  # in a run
    has_minimum: bool = False
    has_levels: bool = True  # rather than floats


READERS = {
    "Q4_0": Encoding(partial(_small_block, bits=4, has_minimum=False), 8),
    "Q4_1": Encoding(partial(_small_block, bits=4, has_minimum=True), 0, has_minimum=True),
    "Q5_0": Encoding(partial(_small_block, bits=5, has_minimum=False), 16),
    "Q5_1": Encoding(partial(_small_block, bits=5, has_minimum=True), 0, has_minimum=True),
    "Q8_0": Encoding(_q8_0, 128),
    "Q2_K": Encoding(_q2_k, 0, scales=2, has_minimum=True),
    "Q3_K": Encoding(_q3_k, 4, scales=2),
    "Q4_K": Encoding(partial(_q4_k_or_q5_k, bits=4), 0, has_minimum=True),
    "Q5_K": Encoding(partial(_q4_k_or_q5_k, bits=5), 0, has_minimum=True),
    "Q6_K": Encoding(_q6_k, 32, scales=2),
    "IQ4_NL": Encoding(_iq4_nl, 128),
    "IQ4_XS": Encoding(_iq4_xs, 128),
    "MXFP4": Encoding(_mxfp4, 12),
    "MXFP4_SPLIT": Encoding(_mxfp4_split, 12),
    "FP8": Encoding(_fp8, 0, has_levels=False),
}


def for_each_run(
    code: Code,
    encoding: str,
    rows: Sequence[StoredRow],
    depth: Value,
    body: Callable[[Value, int, EncodedRun], None],
    *,
    ahead: Operand | None = None,
) -> None:
    """Emits `body(run's number, row's number, run)`, prefetching from `ahead` bytes further on."""
    (values, size), read = BLOCKS[encoding], READERS[encoding].read
    with code.loop(0, depth // values) as index:
        readers = []
        for start, scales, skipped, shift in rows:
            if ahead is not None:
                start.prefetch_stream(index * size + ahead, size)
            apart = [scales.load(index * values + skipped >> shift)] if scales else []
            readers.append(read(start + index * size, *apart))
        for run in range(values // RUN):
            for row, reader in enumerate(readers):
                body(index * (values // RUN) + run, row, next(reader))


def decode_row(
    code: Code,
    encoding: str,
    row: StoredRow,
    depth: Value,
    out: Pointer,
    ahead: Value | None = None,
) -> None:
    def store(index: Value, _: int, run: EncodedRun) -> None:
        for start in range(0, RUN, code.lanes):
            out.store(index * RUN + start, run.values(start, code.lanes))

    for_each_run(code, encoding, [row], depth, store, ahead=ahead)
