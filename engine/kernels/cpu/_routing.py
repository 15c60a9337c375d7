"""Choosing each token's experts, and adding up their answers. A task is a token."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ..._core import Arrays, Step, kernel
from ..._ops import MIX_EXPERTS, ROUTE_SHARES, TOP_K
from ._layouts import is_dense, is_index
from ._rows import exponentiate, launch_rows
from ._threads._pool import SCRATCH_BYTES
from .jit._math import exp

if TYPE_CHECKING:
    from .jit._code import Code
    from .jit._values import Value

_TAKEN = -(2**31)


def _emit_top_k(code: Code) -> None:
    """Values become integers in the same order, below which there is room to mark the taken."""
    (width, k), rows, results = code.integers(2), code.pointer(), code.pointer("int64")
    keys, lanes = code.scratch.view("int32"), code.lanes
    with code.loop(code.start, code.stop) as row:

        def store_keys(i: Value, lanes: int) -> None:
            x = rows.load(row * width + i, lanes)
            bits = code.bits(code.select(x.differs(x), math.inf, x))
            keys.store(i, code.select(bits < 0, -(bits & 0x7FFFFFFF), bits))

        code.sweep(0, width, store_keys)
        keys.store(width, code.vector([_TAKEN] * lanes))
        with code.loop(0, k) as rank:
            tops, places = (
                code.variable(keys.load(0, lanes)),
                code.variable(code.vector([0] * lanes)),
            )
            with code.loop(lanes, width, lanes) as at:
                is_better = keys.load(at, lanes) > tops.get()
                tops.set(code.select(is_better, keys.load(at, lanes), tops.get()))
                places.set(code.select(is_better, at.truncate(32), places.get()))
            is_best = tops.get().equals(code.fold(tops.get(), code.maximum))
            candidates = code.select(is_best, places.get() + code.vector(range(lanes)), 2**31 - 1)
            best = code.fold(candidates, code.minimum).extend(64)
            results.store(row * k + rank, best)
            keys.store(best, code.value(_TAKEN).truncate(32))


@kernel(TOP_K, "cpu")
def _bind_top_k(inputs: Arrays, outputs: Arrays, *, k: int) -> Step | None:
    (x,), (out,) = inputs, outputs
    if not is_dense(x) or x.shape[-1] > SCRATCH_BYTES // 8:
        return None
    return launch_rows((_emit_top_k,), x, [k, x, out])


def _emit_shares(code: Code, normalize: bool) -> None:
    (width, k), rows, choices = code.integers(2), code.pointer(), code.pointer("int64")
    results = code.pointer()
    with code.loop(code.start, code.stop) as row:
        logits, out = rows + row * width, results + row * k
        with code.loop(0, k) as rank:
            choice = choices.load(row * k + rank)
            is_valid = (choice >= 0) & (choice < width)
            logit = logits.load(code.select(is_valid, choice, 0))
            out.store(rank, code.select(is_valid, logit, math.nan))
        among, count = (out, k) if normalize else (logits, width)
        top = code.reduce(count, among.load, code.maximum, -math.inf)
        total = code.reduce(count, lambda i, lanes: exp(among.load(i, lanes) - top))
        exponentiate(code, out, out, k, top)
        code.sweep(0, k, lambda i, lanes: out.store(i, out.load(i, lanes) / total))


@kernel(ROUTE_SHARES, "cpu")
def _bind_shares(inputs: Arrays, outputs: Arrays, *, normalize: bool) -> Step | None:
    (logits, choices), (out,) = inputs, outputs
    if not (is_dense(logits, out) and is_index(choices)):
        return None
    return launch_rows((_emit_shares, normalize), logits, [out.shape[-1], logits, choices, out])


def _emit_mix(code: Code) -> None:
    (width, k), scale = code.integers(2), code.real()
    answers, shares, out, addend = code.pointers(4)
    with code.loop(code.start, code.stop) as row:

        def mix(i: Value, lanes: int) -> None:
            total = code.variable(0.0, lanes)
            with code.loop(row * k, (row + 1) * k) as pair:
                total.add(answers.load(pair * width + i, lanes) * shares.load(pair))
            total.set(total.get() * scale)
            with code.when(addend.address.differs(0)):
                total.add(addend.load(row * width + i, lanes))
            out.store(row * width + i, total.get())

        code.sweep(0, width, mix, 4 * code.lanes)


@kernel(MIX_EXPERTS, "cpu")
def _bind_mix(inputs: Arrays, outputs: Arrays, *, scale: float) -> Step | None:
    (answers, shares, *addend), (out,) = inputs, outputs
    if not is_dense(*inputs, out):
        return None
    arguments = [shares.shape[-1], float(scale), answers, shares, out, *(addend or [None])]
    return launch_rows((_emit_mix,), out, arguments)
