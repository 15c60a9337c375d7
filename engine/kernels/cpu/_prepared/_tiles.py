"""The innermost loops: a few rows of the input times one panel, with the sums in registers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._products._blocked import BLOCK_ROWS, panel_width
from .._products._rounding import add_byte_products

if TYPE_CHECKING:
    from ..jit._code import Code
    from ..jit._target import Target
    from ..jit._values import Pointer, Value

TOP_LEVEL = 255  # of a rounded input
STEP_BYTES = 8  # inputs whose products are added in 16 bits, before they are widened
MAX_ROUNDED_DEPTH = 16384  # for which a task's rounded rows fit the scratch
_UNROLLED = 8


class FloatTile:
    rows = BLOCK_ROWS

    def __init__(self, code: Code) -> None:
        self.code, self.lanes, self.width = code, code.lanes, self.width_for(code.target)

    @staticmethod
    def width_for(target: Target) -> int:
        return panel_width(target)

    def multiply(
        self, rows: list[Pointer], panel: Pointer, lines: Value, ahead: Pointer
    ) -> list[list[Value]]:
        """Meanwhile it asks for an eighth of a panel, from `ahead`."""
        code, lanes, width = self.code, self.lanes, self.width
        sums = [[code.variable(0.0, lanes) for _ in range(width // lanes)] for _ in rows]

        def step(k: Value, line: int) -> None:
            weights = [
                (panel + k * width).load(line * width + at, lanes) for at in range(0, width, lanes)
            ]
            for row, totals in zip(rows, sums, strict=True):
                x = (row + k).load(line).splat(lanes)
                for total, weight in zip(totals, weights, strict=True):
                    total.add(x * weight)

        whole = lines - lines % _UNROLLED
        with code.loop(0, whole, _UNROLLED) as k:
            for at in range(0, width, 16):
                ahead.prefetch(k * (width // _UNROLLED) + at, level=2)
            for line in range(_UNROLLED):
                step(k, line)
        with code.loop(whole, lines) as k:
            step(k, 0)
        return [[total.get() for total in totals] for totals in sums]


class ByteTile:
    """Unsigned levels of the input times signed levels of the weight."""

    rows = 4

    def __init__(self, code: Code) -> None:
        self.code, self.width = code, self.width_for(code.target)
        self.lanes = self.width // 2
        self._has_dot = code.target.has("avx512vnni") or code.target.has("avxvnni")

    @staticmethod
    def suits(target: Target) -> bool:
        return target.has("avx2")

    @staticmethod
    def width_for(target: Target) -> int:
        return 32 if target.has("avx512vnni") else 16

    def round_row(self, x: Pointer, count: Value, levels: Pointer, facts: Pointer) -> None:
        """Each value becomes `level * facts[0] + facts[1]`."""
        code = self.code
        lows = {lanes: code.variable(0.0, lanes) for lanes in (1, 32)}
        highs = {lanes: code.variable(0.0, lanes) for lanes in (1, 32)}
        checks = {lanes: code.variable(0.0, lanes) for lanes in (1, 32)}

        def survey(i: Value, lanes: int) -> None:
            values = x.load(i, lanes)
            lows[lanes].set(code.minimum(lows[lanes].get(), values))
            highs[lanes].set(code.maximum(highs[lanes].get(), values))
            checks[lanes].add(values)

        code.sweep(0, count, survey, 32)
        low = code.minimum(code.fold(lows[32].get(), code.minimum), lows[1].get())
        high = code.maximum(code.fold(highs[32].get(), code.maximum), highs[1].get())
        factor = float(TOP_LEVEL) / code.maximum(high - low, 1e-30)
        offset = low * factor

        def store(i: Value, lanes: int) -> None:
            levels.store(i, code.nearest_integer(x.load(i, lanes) * factor - offset).truncate(8))

        code.sweep(0, count, store, 32)
        # A NaN anywhere in the row reaches all its results.
        facts.store(0, 1.0 / factor + (code.fold(checks[32].get()) + checks[1].get()) * 0.0)
        facts.store(1, low)

    def multiply(
        self, rows: list[Pointer], panel: Pointer, lines: Value, ahead: Pointer
    ) -> list[list[Value]]:
        code, lanes, width, words = self.code, self.lanes, self.width, STEP_BYTES // 4
        zero = code.vector([0] * lanes)
        sums = [[code.variable(zero) for _ in range(width // lanes)] for _ in rows]
        with code.loop(0, lines, words) as k:
            ahead.prefetch(k * (width // _UNROLLED), level=2)
            step = panel.view("int32") + k * width
            weights = [
                [step.load(word * width + at, lanes) for word in range(words)]
                for at in range(0, width, lanes)
            ]
            for row, totals in zip(rows, sums, strict=True):
                x = [(row.view("int32") + k).load(word).splat(lanes) for word in range(words)]
                for total, column in zip(totals, weights, strict=True):
                    total.set(self._add_step(total.get(), x, column))
        return [[code.to_real(total.get()) for total in totals] for totals in sums]

    def _add_step(self, total: Value, x: list[Value], weights: list[Value]) -> Value:
        pairs = list(zip(x, weights, strict=True))
        if self._has_dot:
            for levels, weight in pairs:
                total = add_byte_products(total, levels, weight)
            return total
        code, ones = self.code, self.code.vector([1] * 16).truncate(16)
        first, *others = (
            ones.like(
                code.call(
                    "llvm.x86.avx2.pmadd.ub.sw",
                    ones.ir.type,
                    *(it.reinterpret(8).ir for it in pair),
                )
            )
            for pair in pairs
        )
        narrow = sum(others, first)
        wide = code.call("llvm.x86.avx2.pmadd.wd", total.ir.type, narrow.ir, ones.ir)
        return total + total.like(wide)
