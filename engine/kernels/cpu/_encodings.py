"""Reads GGML's quantized blocks where they lie, a run of 32 values at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from ..._ops import ENCODINGS

if TYPE_CHECKING:
    from .jit._code import Code
    from .jit._values import Pointer, Value

RUN = 32


class EncodedRun(NamedTuple):
    """Each value is `(level - zero) * scale + minimum`."""

    levels: Value  # unsigned bytes
    zero: int
    scales: Sequence[Value]  # one for the run, or one for each half
    minimum: Value | None = None

    def integers(self, start: int, lanes: int) -> Value:
        """Some of the values before their scale and minimum, as float32."""
        signed = (self.levels - self.zero).part(start, lanes)
        return self.levels.code.to_real(signed.extend())

    def values(self, start: int, lanes: int) -> Value:
        scaled = self.integers(start, lanes) * self.scales[start * len(self.scales) // RUN]
        return scaled if self.minimum is None else scaled + self.minimum


def _half(block: Pointer, at: int) -> Value:
    return (block + at).view("float16").load()


def _in_memory(vector: Value) -> Pointer:
    """A lane is broadcast from memory for nothing, and from a register at a shuffle's cost."""
    code = vector.code
    place = code.at(code.stack(vector.lanes).address)  # hidden from the optimizer
    place.store(0, vector)
    return place


def _q8_0(block: Pointer) -> Iterator[EncodedRun]:
    yield EncodedRun(block.load(2, RUN) ^ -128, 128, [_half(block, 0)])


def _small_block(block: Pointer, *, bits: int, has_minimum: bool) -> Iterator[EncodedRun]:
    header = 4 if has_minimum else 2
    nibbles = block.load(header + (4 if bits == 5 else 0), 16)
    levels = (nibbles & 15).shuffle(nibbles >> 4 & 15, range(RUN))
    if bits == 5:
        is_high = (block + header).view("int32").load().reinterpret(bits=1)
        levels = block.code.select(is_high, levels | 16, levels)
    if has_minimum:
        yield EncodedRun(levels, 0, [_half(block, 0)], _half(block, 2))
    else:
        yield EncodedRun(levels, 1 << bits - 1, [_half(block, 0)])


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
        yield EncodedRun(levels, 0, [factors.load(run)], factors.load(8 + run))


def _q6_k(block: Pointer) -> Iterator[EncodedRun]:
    scales = _in_memory(block.code.to_real(block.load(192, 16).extend()) * _half(block, 208))
    for run in range(8):
        half, quarter = divmod(run, 4)
        low = block.load((2 * half + quarter % 2) * RUN, RUN) >> quarter // 2 * 4 & 15
        high = block.load(128 + half * RUN, RUN) >> 2 * quarter & 3
        yield EncodedRun(low | high << 4, 32, [scales.load(2 * run), scales.load(2 * run + 1)])


class Encoding(NamedTuple):
    read: Callable[[Pointer], Iterator[EncodedRun]]
    zero: int
    scales: int = 1  # in a run
    has_minimum: bool = False


READERS = {
    "Q4_0": Encoding(partial(_small_block, bits=4, has_minimum=False), 8),
    "Q4_1": Encoding(partial(_small_block, bits=4, has_minimum=True), 0, has_minimum=True),
    "Q5_0": Encoding(partial(_small_block, bits=5, has_minimum=False), 16),
    "Q5_1": Encoding(partial(_small_block, bits=5, has_minimum=True), 0, has_minimum=True),
    "Q8_0": Encoding(_q8_0, 128),
    "Q4_K": Encoding(partial(_q4_k_or_q5_k, bits=4), 0, has_minimum=True),
    "Q5_K": Encoding(partial(_q4_k_or_q5_k, bits=5), 0, has_minimum=True),
    "Q6_K": Encoding(_q6_k, 32, scales=2),
}


def for_each_run(
    code: Code,
    encoding: str,
    rows: Sequence[Pointer],
    depth: Value,
    body: Callable[[Value, int, EncodedRun], None],
    *,
    ahead: Value | None = None,
) -> None:
    """Emits `body(run's number, row's number, run)`, prefetching from `ahead` bytes further on."""
    values, size = ENCODINGS[encoding]
    with code.loop(0, depth // values) as index:
        blocks = [row + index * size for row in rows]
        if ahead is not None:
            (rows[0] + ahead).prefetch_stream(index * size, size, rows=len(rows))
        readers = [READERS[encoding].read(block) for block in blocks]
        for run in range(values // RUN):
            for row, reader in enumerate(readers):
                body(index * (values // RUN) + run, row, next(reader))


def decode_row(
    code: Code, encoding: str, row: Pointer, depth: Value, out: Pointer, ahead: Value | None = None
) -> None:
    def store(index: Value, _: int, run: EncodedRun) -> None:
        for start in range(0, RUN, code.lanes):
            out.store(index * RUN + start, run.values(start, code.lanes))

    for_each_run(code, encoding, [row], depth, store, ahead=ahead)
