"""An expression means the same for a tensor as for an array."""

import numpy as np
import pytest

import millpond.engine as mp

VALUES = np.random.default_rng(0).normal(size=(3, 1, 4))
EXPRESSIONS = [
    *(f"x.{name}()" for name in ("flatten", "ravel", "squeeze", "sum", "std", "argmax")),
    *(f"x.{name}(2)" for name in ("prod", "cumsum", "mean", "var", "max", "min", "argmin")),
    "x.sum(axis=(0, 2), keepdims=True)",
    "(x > 0).any(2)",
    "(x > -1).all(0)",
    "x.clip(0, 1)",
    "x.swapaxes(0, 2)",
    "x[0].dot(x[:, 0].T)",
    "m.concatenate([x, x[0]], axis=None)",
    "m.roll(x, (1, -2), axis=(0, 2))",
    "m.roll(x, 1, axis=(0, -1))",
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_the_result_is_numpys(expression):
    def evaluate(x):
        return eval(expression, {"m": mp, "x": x})

    expected = eval(expression, {"m": np, "x": VALUES})
    for run in (evaluate, mp.function(evaluate)):
        np.testing.assert_allclose(run(mp.tensor(VALUES)).numpy(), expected, strict=True)
