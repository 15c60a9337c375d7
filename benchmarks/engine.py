"""What the engine adds to its kernels, what fusion saves, and how graphs scale with depth."""

import gc
import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

import millpond.engine as mp
from benchmarks.harness import medians, parse_arguments, report

CHAIN_OPS = 100
CHAIN_ELEMENTS = 16_000_000
DEPTHS = (2_500, 10_000)


def microseconds(statement: str, names: dict[str, Any], calls: int) -> Callable[[], float]:
    timer = timeit.Timer(statement, globals=names)
    timer.timeit(2)
    return lambda: timer.timeit(calls) / calls * 1e6


def small_ops(rounds: int) -> None:
    """The kernels are the NumPy calls that the plan makes, written out with no loop around them."""

    def chain(x: Any, y: Any) -> Any:
        for _ in range(CHAIN_OPS // 2):
            x = mp.sin(x) * y
        return x

    x, y, a, b = np.random.default_rng(0).random((4, 16), np.float32)
    names = {"x": x, "y": y, "a": a, "b": b, "sin": np.sin, "multiply": np.multiply}
    names |= {"tx": mp.tensor(x), "ty": mp.tensor(y), "chain": chain}
    names |= {"traced_chain": mp.function(chain), "traced_sin": mp.function(mp.sin)}
    kernels = "sin(x, a); multiply(a, y, b)" + "; sin(b, a); multiply(a, y, b)" * (
        CHAIN_OPS // 2 - 1
    )
    exec(kernels, names)
    np.testing.assert_array_equal(names["traced_chain"](x, y).numpy(), b)
    contenders = {
        "kernels (µs)": microseconds(kernels, names, 500),
        "traced (µs)": microseconds("traced_chain(tx, ty)", names, 500),
        "eager (µs)": microseconds("chain(tx, ty)", names, 30),
    }
    bare, *ours = medians(contenders, rounds=rounds * 3).values()
    traced, eager = ((each - bare) / CHAIN_OPS for each in ours)
    report(f"Traced op in a chain of {CHAIN_OPS}, µs beyond its kernel", traced, at_most=2)
    report("Eager op, µs beyond its kernel", eager)
    contenders = {
        "kernel (µs)": microseconds("sin(x, a)", names, 20_000),
        "traced (µs)": microseconds("traced_sin(tx)", names, 20_000),
    }
    bare, call = medians(contenders, rounds=rounds * 3).values()
    report("Whole call of a one-op traced function, µs beyond its kernel", call - bare)


def ten_ops(xp: Any, x: Any, y: Any) -> Any:
    return xp.tanh(xp.maximum(xp.sqrt(xp.abs(x * y + 1)) - y, 0) * 0.5 + x) / 3


def ten_ops_in_place(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """NumPy at its best: one allocation, for the result."""
    out = x * y
    out += 1
    np.abs(out, out)
    np.sqrt(out, out)
    out -= y
    np.maximum(out, 0, out=out)
    out *= 0.5
    out += x
    np.tanh(out, out)
    out /= 3
    return out


def seconds(function: Callable[[], Any]) -> Callable[[], float]:
    def measure() -> float:
        gc.collect()
        started = time.perf_counter()
        function()
        return time.perf_counter() - started

    return measure


def fusion(rounds: int) -> None:
    x, y = np.random.default_rng(0).standard_normal((2, CHAIN_ELEMENTS), np.float32)
    traced = mp.function(lambda x, y: ten_ops(mp, x, y))
    np.testing.assert_allclose(traced(x, y).numpy(), ten_ops_in_place(x, y), 1e-5, 1e-7)
    found = medians(
        {
            "NumPy (s)": seconds(lambda: ten_ops(np, x, y)),
            "NumPy in place (s)": seconds(lambda: ten_ops_in_place(x, y)),
            "millpond (s)": seconds(lambda: traced(x, y)),
        },
        rounds=rounds * 3,
        prime_bytes=4 * x.nbytes,
    )
    for peer in ("NumPy", "NumPy in place"):
        ratio = found[f"{peer} (s)"] / found["millpond (s)"]
        report(f"Ten elementwise ops on 16 million floats, speed over {peer}", ratio, at_least=3)


def deep_gradient(depth: int) -> None:
    graph = mp.Graph()
    x = y = graph.placeholder(np.float64, ())
    for level in range(depth):
        y = mp.sin(y) if level % 2 else y + x
    assert mp.Session(graph).run(mp.gradients(y, x), {x: 0.0}) == [depth // 2 + 1]


def depth(rounds: int) -> None:
    deep_gradient(10)
    # The same number of ops in each, so that a change in the machine's speed touches both alike.
    contenders = {
        f"{DEPTHS[1] // n} x {n:,} ops (s)": seconds(
            lambda n=n: [deep_gradient(n) for _ in range(DEPTHS[1] // n)]
        )
        for n in DEPTHS
    }
    shallow, deep = medians(contenders, rounds=rounds).values()
    report(f"Seconds to build, differentiate and run a graph {DEPTHS[1]:,} ops deep", deep)
    claim = f"Time per op at depth {DEPTHS[1]:,} over that at {DEPTHS[0]:,} (1 is linear)"
    report(claim, deep / shallow)


CASES = {"small": small_ops, "fusion": fusion, "depth": depth}

if __name__ == "__main__":
    arguments = parse_arguments(__doc__, list(CASES))
    for case in arguments.cases:
        CASES[case](arguments.rounds)
