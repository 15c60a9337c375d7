"""Random ops. A seed gives the numbers that it gives on the CPU."""

import ctypes
from functools import partial
from typing import Any

import numpy as np

from ..._op import get_op
from ._arguments import flat
from ._steps import Arrays, Steps, binds


def _halves(number: int) -> tuple[int, int]:
    return ctypes.c_int64(number).value, ctypes.c_int64(number >> 64).value


@binds("random_uniform")
def _uniform(steps: Steps, inputs: Arrays, outputs: Arrays) -> None:
    gpu, key, out = steps.gpu, inputs[0], outputs[0]

    def draw() -> None:
        seed = key.to_host().astype(np.uint64).ravel().tolist()
        seeded, drawing = np.random.PCG64(seed).state["state"], Steps(gpu)
        state = _halves(seeded["state"]), _halves(seeded["inc"])
        drawing.spread("random_uniform", out.size, flat(out), out.size, *state)
        drawing()

    steps.then(draw)


def _drawn_on_host(name: str, steps: Steps, inputs: Arrays, outputs: Arrays, **attrs: Any) -> None:
    """NumPy rejects some draws, so where each number's draws start is known only in turn."""
    key, out = inputs[0], outputs[0]
    like = np.broadcast_to(np.zeros((), out.dtype), out.shape)

    def draw() -> None:
        out[...] = get_op(name).reference(key.to_host(), like, **attrs)

    steps.then(draw)


for _name in ("random_normal", "random_integers"):
    binds(_name)(partial(_drawn_on_host, _name))
