"""Attention within texts that are joined end to end. A task is a block of one head's queries."""

from __future__ import annotations

import functools
import itertools
from typing import TYPE_CHECKING

import numpy as np

from ...._core import FLOAT32, Arrays, Step, kernel
from ...._ops import JOINED_ATTENTION
from .._products._blocked import panel_width
from .._threads._launch import launch
from ..jit._target import host
from ._blocks import _KEY_BLOCK, MAX_HEAD_SIZE, _Block
from ._heads import Heads, Problem, head_arguments, problem_arguments

if TYPE_CHECKING:
    from ..jit._code import Code


def _emit_joined(code: Code, has_bias: bool) -> None:
    p = Problem(code, sink_type="")
    operands = [Heads(code) for _ in range(4)]
    table, block = code.pointer("int64"), _Block(p)
    bias, bias_stride = code.pointer(), code.integer()
    with code.loop(code.start, code.stop) as task:
        start, length, top = (table.load(task // p.heads * 3 + n) for n in range(3))
        head, rows = task % p.heads, code.minimum(length - top, block.width)
        query, key, value, out = (each.of(code.value(0), head).skip(start) for each in operands)
        block.start(query.skip(top), rows, head)
        with code.loop(0, length, _KEY_BLOCK) as first:
            count = code.minimum(length - first, _KEY_BLOCK)
            block.score(key.skip(first), count)
            if has_bias:
                with code.loop(0, count) as row:
                    added = bias.load(head * bias_stride + top - first - row, block.width)
                    scores = block.scores + row * block.width
                    scores.store(0, scores.load(0, block.width) + added)
            block.exponentiate(count)
            block.mix(value.skip(first), count)
        block.finish(out.skip(top), rows)


@functools.lru_cache(maxsize=4)  # every layer asks for the same
def _blocks_of(lengths: tuple[int, ...], width: int) -> np.ndarray:
    """For each block: where its text starts, the text's length, and its own place in the text."""
    starts = itertools.accumulate(lengths, initial=0)
    texts = zip(starts, lengths, strict=False)
    return np.array([(at, n, top) for at, n in texts for top in range(0, n, width)], np.int64)


@kernel(JOINED_ATTENTION, "cpu")
def _bind_joined(
    inputs: Arrays, outputs: Arrays, *, lengths: tuple[int, ...], heads: int
) -> Step | None:
    operands, width = [each[None] for each in (*inputs[:3], *outputs)], panel_width(host())
    query, size = operands[0], inputs[0].shape[1] // heads
    arrays = head_arguments(size, *operands)
    if not arrays or size > MAX_HEAD_SIZE or any(each.dtype != FLOAT32 for each in inputs):
        return None
    attrs = {"heads": heads, "scale": size**-0.5, "causal": False, "window": 0}
    blocks = _blocks_of(lengths, width)
    # The bias has a row for each head here, with room for the lanes past a text's end.
    rows = np.zeros((heads, 2 * max(lengths) - 1 + width), FLOAT32)
    bias = [rows[:, max(lengths) - 1 :], rows.shape[1]]
    attend = launch(
        (_emit_joined, len(inputs) > 3),
        [*problem_arguments(query, query, 0, None, **attrs), *arrays, blocks, *bias],
        tasks=len(blocks) * heads,
        work=query.size * max(lengths),
    )
    if not inputs[3:]:
        return attend

    def step() -> None:
        rows[:, :-width] = inputs[3].T
        attend()

    return step
