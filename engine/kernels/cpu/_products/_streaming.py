"""Products with few rows, whose speed is that of reading `right` once. Nothing is packed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from .._encodings import BLOCKS, READERS, RUN, EncodedRun, StoredRow, for_each_run
from ..jit._compiler import Kernel
from . import _rounding
from ._tiles import Product, Types, for_each_tile, store_sums

if TYPE_CHECKING:
    from ..jit._code import Code
    from ..jit._values import Pointer, Value, Variable

_MAX_TILE_ROWS = 4
_STREAMS = 4  # places in `right` that are read at once
_STORED_TOGETHER = 4  # columns
_STREAM_PREFETCH_BYTES = 1024
_PREFETCH_BYTES = 4096


def streaming_kernel(types: Types, rows: int) -> Kernel:
    if not types.transposed:
        return (_emit_weighted_rows, types)
    passes = -(-rows // _MAX_TILE_ROWS)
    return (_emit_dots, types, -(-rows // passes))


def _spread(factors: Sequence[Value], lanes: int) -> Value:
    """Each fills its share of the lanes."""
    return factors[0].code.join([each.splat(lanes // len(factors)) for each in factors])


def _spreader(code: Code, parts: int) -> Callable[[Sequence[Value]], Value]:
    """`_spread` over a whole vector. AVX-512 has masked broadcasts, which LLVM turns into three
    shuffles each if it can see the masks."""
    if code.lanes < 16 or not code.target.has("avx512f"):
        return partial(_spread, lanes=code.lanes)
    places = code.vector([lane * parts // code.lanes for lane in range(code.lanes)]).pinned()
    masks = [places.equals(part) for part in range(1, parts)]

    def spread(factors: Sequence[Value]) -> Value:
        vector = factors[0]
        for mask, factor in zip(masks, factors[1:], strict=True):
            vector = code.select(mask, factor, vector)
        return vector

    return spread


class _Dots(NamedTuple):
    """The dot products of a few rows of `left` with a few of a transposed `right`."""

    code: Code
    lefts: Sequence[Pointer]
    stored: Sequence[StoredRow]
    depth: Value

    @property
    def rights(self) -> list[Pointer]:
        return [row.start for row in self.stored]

    def _prefetch(self, offset: Value, count: int) -> None:
        for right in self.rights:
            right.prefetch_stream(offset + _STREAM_PREFETCH_BYTES // right.itemsize, count)

    def _for_each_run(self, encoding: str, add: Callable[[Value, int, EncodedRun], None]) -> None:
        ahead = _STREAM_PREFETCH_BYTES
        for_each_run(self.code, encoding, self.stored, self.depth, add, ahead=ahead)

    def _zeros(self, lanes: int) -> list[list[Variable]]:
        return [[self.code.variable(0.0, lanes) for _ in self.rights] for _ in self.lefts]

    def _folded(self, sums: list[list[Variable]]) -> list[Value]:
        return [self.code.fold_each([total.get() for total in row]) for row in sums]

    def of_floats(self) -> list[Value]:
        code, lanes = self.code, self.code.lanes
        span = max(lanes, 64 // self.rights[0].itemsize)  # a cache line
        sums, whole = self._zeros(lanes), self.depth - self.depth % span

        def add(sums: list[list[Variable]], k: Value, lanes: int) -> None:
            inputs = [left.load(k, lanes) for left in self.lefts]
            for column, right in enumerate(self.rights):
                weights = right.load(k, lanes)
                for row, x in zip(sums, inputs, strict=True):
                    row[column].add(x * weights)

        with code.loop(0, whole, span) as k:
            self._prefetch(k, span)
            for offset in range(0, span, lanes):
                add(sums, k + offset, lanes)
        totals = [code.variable(total) for total in self._folded(sums)]
        with code.loop(whole, self.depth) as k:
            weights = code.join([right.load(k) for right in self.rights])
            for total, left in zip(totals, self.lefts, strict=True):
                total.add(weights * left.load(k))
        return [total.get() for total in totals]

    def of_pairs(self) -> list[Value]:
        lanes = self.code.lanes
        sums = self._zeros(lanes)
        with self.code.loop(0, self.depth // 2, lanes) as k:
            self._prefetch(2 * k, 2 * lanes)
            for column, right in enumerate(self.rights):
                weights = right.view("float32").load(k, lanes)
                for row, left in zip(sums, self.lefts, strict=True):
                    total = row[column]
                    total.set(
                        _rounding.add_pair_products(total.get(), left.load(k, lanes), weights)
                    )
        return self._folded(sums)

    def of_quantized(self, encoding: str) -> list[Value]:
        lanes = self.code.lanes
        sums, starts = self._zeros(lanes), range(0, RUN, lanes)

        def add(index: Value, column: int, run: EncodedRun) -> None:
            inputs = [[left.load(index * RUN + at, lanes) for at in starts] for left in self.lefts]
            if len(inputs) == len(run.scales) == 1 and not run.minimums:
                # With one row, scaling the run's sum is less work than scaling its values.
                terms = [
                    x * run.unscaled(at, lanes) for x, at in zip(inputs[0], starts, strict=True)
                ]
                sums[0][column].add(sum(terms[1:], terms[0]) * run.scales[0])
                return
            for number, at in enumerate(starts):
                weights = run.values(at, lanes)
                for row, xs in zip(sums, inputs, strict=True):
                    row[column].add(xs[number] * weights)

        self._for_each_run(encoding, add)
        return self._folded(sums)

    def of_bytes(self, encoding: str, digits: int) -> list[Value]:
        """With AVX-512, a vector has a run from each of two columns."""
        code, words, runs = self.code, _rounding.LEVEL_WORDS, self.depth // RUN
        together, size = code.lanes // words, (digits + 1) * words
        sums = [
            [code.variable(0.0, code.lanes) for _ in self.stored[::together]] for _ in self.lefts
        ]
        scales = [(left + runs * size).pinned() for left in self.lefts]
        minimums = _Minimums(encoding, [each + runs for each in scales], self._zeros(words))
        spread, waiting = _spreader(code, together * READERS[encoding].scales), list[EncodedRun]()

        def add(index: Value, column: int, run: EncodedRun) -> None:
            minimums.add(index, column, run)
            waiting.append(run)
            if len(waiting) < together:
                return
            levels = code.join([each.levels for each in waiting]).reinterpret(32)
            factors = spread([scale for each in waiting for scale in each.scales])
            waiting.clear()
            for row, left, scale in zip(sums, self.lefts, scales, strict=True):
                record = left.view("int32") + index * size
                *parts, offsets = (
                    code.join([record.load(at, words)] * together) for at in range(0, size, words)
                )
                zeros = code.vector([0] * code.lanes)
                dots = offsets if run.zero and digits == 1 else zeros
                for place, part in enumerate(parts):
                    dots = _rounding.add_byte_products(dots << 8 * bool(place), levels, part)
                dots = dots + offsets if run.zero and digits > 1 else dots
                row[column // together].add(code.to_real(dots) * (factors * scale.load(index)))

        self._for_each_run(encoding, add)
        for row, totals in zip(sums, minimums.totals, strict=True):
            for column, total in enumerate(totals):
                part = row[column // together].get().part(column % together * words, words)
                total.set(total.get() + part if READERS[encoding].has_minimum else part)
        return self._folded(minimums.totals)

    def of_digits(self, encoding: str, digits: int) -> list[Value]:
        code, lanes, (left,) = self.code, _rounding.LEVEL_WORDS, self.lefts
        (sums,) = self._zeros(lanes)
        words = digits * RUN // 2
        minimums = _Minimums(encoding, [left + (lanes + self.depth // RUN * words)], [sums])

        def add(index: Value, column: int, run: EncodedRun) -> None:
            record, scales = left + (lanes + index * words), _spread(run.scales, lanes)
            pairs = (run.levels - run.zero).reinterpret(16)
            weights = [each.reinterpret(32) for each in (pairs << 8, pairs & -256)]
            parts = []
            for at in range(0, 2 * digits * lanes, 2 * lanes):
                even, odd = (record.view("int32").load(at + n, lanes) for n in (0, lanes))
                dots = _rounding.short_products(even, weights[0])
                parts.append(code.to_real(dots + _rounding.short_products(odd, weights[1])))
            whole = parts[0] if digits == 1 else parts[0] + parts[1] * (1 / _rounding.DIGIT_BASE)
            sums[column].add(whole * scales)
            minimums.add(index, column, run)

        self._for_each_run(encoding, add)
        return [self._folded([sums])[0] * left.load()]

    def of(self, types: Types) -> list[Value]:
        if types.rounding in _rounding.DIGITS:
            return self.of_digits(types.right, _rounding.DIGITS[types.rounding])
        if types.rounding in _rounding.BYTE_DIGITS:
            return self.of_bytes(types.right, _rounding.BYTE_DIGITS[types.rounding])
        if types.right in READERS:
            return self.of_quantized(types.right)
        return self.of_pairs() if types.rounding else self.of_floats()


class _Minimums:
    """What the weights' minimums add: each one, times the sum of the values that share it."""

    def __init__(
        self, encoding: str, part_sums: Sequence[Pointer], totals: list[list[Variable]]
    ) -> None:
        self._part_sums, self.totals = part_sums, totals
        self._is_one_run = BLOCKS[encoding][0] == RUN
        self._waiting: list[list[Value]] = [[] for _ in totals[0]]  # until they fill a vector

    def add(self, index: Value, column: int, run: EncodedRun) -> None:
        lanes, waiting = _rounding.LEVEL_WORDS, self._waiting[column]
        waiting.extend(run.minimums)
        if len(waiting) < (1 if self._is_one_run else lanes):
            return
        first = (index + 1) * len(run.minimums) - len(waiting)
        factors = index.code.join(waiting) * (len(waiting) / lanes)
        for row, sums in zip(self.totals, self._part_sums, strict=True):
            row[column].add(sums.load(first, len(waiting)) * factors)
        waiting.clear()


def _emit_dots(code: Code, types: Types, tile_rows: int) -> None:
    """Each stream has its own part of the columns. A core reads several distant places up to half
    again as fast as one, and adjacent rows are one place to its prefetcher."""
    streams = _STREAMS if 2 * _STREAMS * tile_rows <= code.target.registers else _STREAMS // 2
    count = _STORED_TOGETHER
    held = code.stack(tile_rows * count * streams)

    def compute(p: Product) -> None:
        part = (p.columns + (streams * count - 1)) // (streams * count) * count
        with code.loop(0, part, count) as first, code.loop(0, p.rows, tile_rows) as row:
            q = p.skip(types, rows=row, columns=first)
            with code.loop(0, code.minimum(q.columns, count)) as column:
                rights = [q.right_at(column + stream * part) for stream in range(streams)]
                dots = _Dots(code, q.left_rows(tile_rows), rights, p.depth)
                for index, sums in enumerate(dots.of(types)):
                    held.store((column + index * count) * streams, sums)
            with code.loop(0, streams) as stream, code.when(stream * part < q.columns):
                cells = [held.load(stream + at * streams) for at in range(tile_rows * count)]
                lines = [[code.join(cells[at : at + count])] for at in range(0, len(cells), count)]
                store_sums(code, q.skip(types, columns=stream * part), lines)

    for_each_tile(code, types, compute)


def _emit_weighted_rows(code: Code, types: Types) -> None:
    """For `right` in its plain layout: `out` is a weighted sum of its rows."""

    def add_rows(p: Product, k: Value, count: int) -> None:
        streams = [p.right + (k + index) * p.right_stride for index in range(count)]
        ahead = code.maximum(count * p.right_stride, _PREFETCH_BYTES // p.right.itemsize)
        with code.loop(0, p.rows) as row:
            left, out = p.left_row(row) + k, p.out + p.out_offset(row)
            factors = [left.load(index) * p.scale for index in range(count)]

            def add(column: Value, lanes: int) -> None:
                total = out.load(column, lanes)
                for factor, stream in zip(factors, streams, strict=True):
                    for line in range(0, lanes if lanes > 1 else 0, 64 // stream.itemsize):
                        stream.prefetch(column + ahead + line, level=2)
                    total = total + factor * stream.load(column, lanes)
                out.store(column, total)

            code.sweep(0, p.columns, add, 2 * code.lanes)

    def compute(p: Product) -> None:
        zeros = [[code.value(0.0).splat(code.lanes)]]
        with code.loop(0, p.rows) as row, code.loop(0, p.columns, code.lanes) as column:
            store_sums(code, p.skip(types, rows=row, columns=column), zeros)
        whole = p.depth - p.depth % _STREAMS
        with code.loop(0, whole, _STREAMS) as k:
            add_rows(p, k, _STREAMS)
        with code.loop(whole, p.depth) as k:
            add_rows(p, k, 1)

    for_each_tile(code, types, compute)
