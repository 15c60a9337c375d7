"""What the engine adds to its kernels, what fusion saves, how graphs scale, and a training step."""

import functools
import gc
import time
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import millpond.engine as mp
from benchmarks.harness import medians, parse_arguments, report

CHAIN_OPS = 100
CHAIN_ELEMENTS = 16_000_000
DEPTHS = (2_500, 10_000)

Training = Callable[[], float]  # takes a step, and gives the loss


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


def network(ops: Any, parameters: Sequence[Any], x: Any) -> Any:
    """Three times a 3x3 convolution, ReLU and a 2x2 maximum, and then a linear layer."""
    conv, relu, max_pool = ops
    *layers, matrix, bias = parameters
    for weight, shift in zip(layers[::2], layers[1::2], strict=True):
        x = max_pool(relu(conv(x, weight, shift, padding=1)), 2)
    return x.reshape(x.shape[0], -1) @ matrix + bias


def our_training(initial: Sequence[np.ndarray], x: Any, labels: Any, traced: bool) -> Training:
    optimizer, parameters = mp.SGD(0.01, momentum=0.9), list(map(mp.tensor, initial))
    held = [parameters, optimizer.init(parameters)]

    def loss(parameters: Any, x: Any, labels: Any) -> Any:
        return mp.cross_entropy(network((mp.conv, mp.relu, mp.max_pool), parameters, x), labels)

    def update(parameters: Any, state: Any, x: Any, labels: Any) -> Any:
        value, gradients = mp.value_and_grad(loss)(parameters, x, labels)
        return value, *optimizer.update(parameters, gradients, state)

    run = mp.function(update) if traced else update

    def step() -> float:
        value, *held[:] = run(*held, x, labels)
        return float(value)

    return step


def torch_training(initial: Sequence[np.ndarray], x: Any, labels: Any, variant: str) -> Training:
    import torch
    from torch.nn import functional

    def laid_out(array: np.ndarray) -> Any:
        is_last = variant != "torch" and array.ndim == 4
        return torch.tensor(array).to(memory_format=torch.channels_last if is_last else None)

    parameters = [laid_out(each).requires_grad_() for each in initial]
    optimizer = torch.optim.SGD(parameters, 0.01, momentum=0.9, fused=True)
    images, classes = laid_out(x), torch.tensor(labels)

    def loss() -> Any:
        ops = functional.conv2d, functional.relu_, functional.max_pool2d
        return functional.cross_entropy(network(ops, parameters, images), classes)

    run = torch.compile(loss) if variant == "torch compiled" else loss

    def step() -> float:
        optimizer.zero_grad()
        (value := run()).backward()
        optimizer.step()
        return value.item()

    return step


def convolution(rounds: int) -> None:
    random = np.random.default_rng(0)
    x, labels = random.standard_normal((64, 3, 32, 32), np.float32), random.integers(10, size=64)
    shapes = [(32, 3, 3, 3), 32, (64, 32, 3, 3), 64, (64, 64, 3, 3), 64, (1024, 10), 10]
    initial = [random.standard_normal(shape, np.float32) * 0.05 for shape in shapes]
    steps = {"traced": our_training(initial, x, labels, True)}
    steps["eager"] = our_training(initial, x, labels, False)
    for variant in ("torch", "torch channels last", "torch compiled"):
        steps[variant] = torch_training(initial, x, labels, variant)
    losses = [[step() for _ in range(4)] for step in steps.values()]
    np.testing.assert_allclose(losses, [losses[-1]] * len(losses), rtol=1e-3)

    def milliseconds(step: Training) -> float:
        time.sleep(0.2)  # for the last contender's threads to stop spinning
        step()
        return timeit.timeit(step, number=10) * 100

    timers = {f"{name} (ms)": functools.partial(milliseconds, it) for name, it in steps.items()}
    traced, eager, *theirs = medians(timers, rounds=rounds * 3).values()
    claim = "Training step of a small convolutional network"
    report(f"{claim}, traced: speed over torch's best", min(theirs) / traced, at_least=1)
    report(f"{claim}, eager: speed over torch's best eager", min(theirs[:2]) / eager, at_least=1)


CASES = {"small": small_ops, "fusion": fusion, "depth": depth, "convolution": convolution}

if __name__ == "__main__":
    arguments = parse_arguments(__doc__, list(CASES))
    for case in arguments.cases:
        CASES[case](arguments.rounds)
