"""Random ops. A seed gives the numbers that it gives on the CPU."""

import ctypes
from functools import partial

import numpy as np

from ._arguments import flat
from ._steps import Arrays, Steps, binds


def _word(number: int) -> int:
    return ctypes.c_int64(number).value


def _draw(name: str, steps: Steps, inputs: Arrays, outputs: Arrays, **attrs: int) -> None:
    gpu, key, out = steps.gpu, inputs[0], outputs[0]
    bounds = [_word(attrs["low"]), _word(attrs["high"] - attrs["low"])] if attrs else []

    def seed_and_launch() -> None:
        seed = key.to_host().astype(np.uint64).ravel().tolist()
        seeded, drawing = np.random.PCG64(seed).state["state"], Steps(gpu)
        state = tuple(_word(seeded[part] >> by) for part in ("state", "inc") for by in (0, 64))
        drawing.spread(name, out.size, flat(out), out.size, state, *bounds)
        drawing()

    steps.then(seed_and_launch)


for _name in ("random_uniform", "random_normal", "random_integers"):
    binds(_name)(partial(_draw, _name))
