"""On cuda:0: the test suite, greedy tokens against the CPU's, decoding, experts, formats, loading.

The suite runs every kernel against its reference, and a tiny model of each family.

Needs the extras `cuda` and `test`. Without a GPU it reports nothing.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import millpond.engine as mp
from benchmarks.harness import medians, parse_arguments, report
from benchmarks.models import REPOSITORY, download_model
from millpond.engine._core import apply
from millpond.engine._ops import ENCODINGS, SCALED_ENCODINGS
from millpond.engine.models import load_model
from millpond.tensor_io import open_checkpoint, save_checkpoint
from tests.support.store import serve
from tests.support.weights import random_weight

DEVICE = "cuda:0"
EXPERTS_REPOSITORY = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = ("Why is the sky blue?", "Count from one to twenty.", "The mill stood by a pond. " * 100)
COMPARED_TOKENS, DECODED_TOKENS, PROMPT_TOKENS = 64, 256, 512
FORMAT_STACK, FORMAT_REPEATS = (8, 4096), 50  # experts and their side: more than a GPU's cache
LAYERS, WIDTH = 32, 2048  # of the checkpoint that is loaded: 3.9 GB, in a Llama's proportions


def check_suite() -> None:
    command = [sys.executable, "-m", "pytest", "-q", "tests/engine/cuda"]
    variables = os.environ | {"REQUIRE_GPU": "1"}
    if subprocess.run(command, cwd=Path(__file__).parent.parent, env=variables).returncode:
        sys.exit("the tests fail on this GPU")


def check_tokens(folder: Path) -> None:
    found = {}
    for device in ("cpu", DEVICE):
        with load_model(folder, device=device) as model:
            prompts = [model.tokenizer.encode(prompt) for prompt in PROMPTS]
            found[device] = [
                list(model.generate(ids, COMPARED_TOKENS, stop_tokens=())) for ids in prompts
            ]
    if found[DEVICE] != found["cpu"]:
        sys.exit(f"the greedy tokens differ: {found}")
    report(
        f"{folder.name}: greedy tokens compared with the CPU's, all equal", np.size(found[DEVICE])
    )


class Clock:
    """Notes when each token reaches the host. To transformers it is a streamer."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    def rate(self) -> float:
        """Tokens a second, after the first."""
        return (DECODED_TOKENS - 1) / (self.times[-1] - self.times[-DECODED_TOKENS])


def rate_of(generate: Callable[[], Iterable[int]]) -> float:
    clock = Clock()
    for token in generate():
        clock.put(token)
    return clock.rate()


def transformers_rates(folder: Path, prompt: list[int]) -> dict[str, Callable[[], float]]:
    import torch
    import transformers

    ids = torch.tensor([prompt], device=DEVICE)

    def load(dtype: Any) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(DEVICE)

    @torch.inference_mode()
    def bare_loop(model: Any) -> Iterator[int]:
        """Without generate()'s bookkeeping."""
        latest, cache = ids, None
        for _ in range(DECODED_TOKENS):
            result = model(latest, use_cache=True, logits_to_keep=1, past_key_values=cache)
            latest, cache = result.logits.argmax(-1), result.past_key_values
            yield int(latest)

    def compiled(model: Any) -> float:
        """With a static cache, generate() compiles its step and replays it as a CUDA graph."""
        clock = Clock()
        lengths = {"min_new_tokens": DECODED_TOKENS, "max_new_tokens": DECODED_TOKENS}
        model.generate(
            ids, do_sample=False, cache_implementation="static", streamer=clock, **lengths
        )
        return clock.rate()

    return {
        "eager float32": partial(rate_of, partial(bare_loop, load(torch.float32))),
        "eager bfloat16": partial(rate_of, partial(bare_loop, load(torch.bfloat16))),
        "compiled bfloat16": partial(compiled, load(torch.bfloat16)),
    }


def measure_decoding(folder: Path, rounds: int) -> None:
    with load_model(folder, device=DEVICE) as model:
        prompt = list(model.tokenizer.encode(PROMPTS[0]))
        ours = partial(model.generate, prompt, DECODED_TOKENS, stop_tokens=(), reuse=False)
        contenders = {"millpond": partial(rate_of, ours), **transformers_rates(folder, prompt)}
        for warm_up in [*contenders.values()] * 2:
            warm_up()
        rates = medians(contenders, rounds=rounds)
    ours = rates.pop("millpond")
    report(
        f"{folder.name}, decoding: times transformers' best", ours / max(rates.values()), at_least=3
    )
    del rates["compiled bfloat16"]
    claim = f"{folder.name}, decoding: times transformers without compiling"
    report(claim, ours / max(rates.values()))


def measure_experts(folder: Path, rounds: int) -> None:
    check_tokens(folder)
    measure_decoding(folder, rounds)
    with load_model(folder, device=DEVICE) as model:
        prompt = model.tokenizer.encode(PROMPTS[2])[:PROMPT_TOKENS]

        def rate() -> float:
            started = time.perf_counter()
            next(model.generate(prompt, 1, reuse=False))
            return len(prompt) / (time.perf_counter() - started)

        rate()
        report(f"{folder.name}, a prompt: tokens a second", medians({"": rate}, rounds=rounds)[""])


def measure_formats(rounds: int) -> None:
    """Each way to store weights, in a decode step's products: dense, and through experts."""
    experts, side = FORMAT_STACK
    x, choices = mp.ones((1, side), device=DEVICE), mp.tensor([range(experts)], DEVICE)
    for kind in ("bfloat16", "float16", *ENCODINGS, *SCALED_ENCODINGS):
        weight = random_weight(kind, experts * side, side)
        matrix = [mp.tensor(each, DEVICE) for each in (weight.stored, *weight.scales)]
        stack = [each.reshape(experts, -1, each.shape[-1]) for each in matrix]
        options = {"transposed": True, **weight.attrs}
        extras = ("scales",) * len(weight.scales)
        products = {
            "dense": partial(apply, "linear", x, *matrix, extras=extras, scale=1.0, **options),
            "experts": partial(apply, "expert_linear", x, choices, *stack, extras=(), **options),
        }
        expected, contenders = weight.values.sum(axis=1), {}
        for name, product in products.items():
            run = mp.function(lambda product=product: product())
            if abs(run().numpy().ravel() - expected).max() > 1e-3 * abs(expected).max():
                sys.exit(f"the {name} product of {kind} is wrong")
            contenders[name] = partial(reading_rate, run, weight.stored.nbytes)
        report(f"{kind}: GB/s of weights read", medians(contenders, rounds=rounds)["dense"])


def reading_rate(run: Callable[[], mp.Tensor], nbytes: int) -> float:
    started = time.perf_counter()
    [run() for _ in range(FORMAT_REPEATS)][-1].numpy()
    return FORMAT_REPEATS * nbytes / 1e9 / (time.perf_counter() - started)


def write_checkpoint(path: Path, layers: int, width: int) -> None:
    rows = {"qkv": 3 * width // 2, "out": width, "gate": 4 * width, "up": 4 * width}
    shapes = {name: (count, width) for name, count in rows.items()}
    shapes |= {"down": (width, 4 * width), "norm": (width,)}
    bits = np.random.default_rng(0).integers(2**14, size=4 * width**2 + layers, dtype=np.uint16)
    tensors = {
        f"{layer}.{name}": bits[layer : layer + np.prod(shape)].view(mp.bfloat16).reshape(shape)
        for layer in range(layers)
        for name, shape in shapes.items()
    }
    save_checkpoint(path, tensors)


def with_millpond(url: str, device: str) -> dict[str, Any]:
    return open_checkpoint(url).load(framework="torch", device=device)


def with_safetensors(path: str, device: str) -> dict[str, Any]:
    import safetensors.torch

    return safetensors.torch.load_file(path, device=device)


def timed_load(load: Callable[..., Any], source: str, device: str) -> tuple[float, list[int]]:
    """GB/s, and each tensor's checksum. A tiny load first pays for imports and CUDA's start."""
    import torch

    synchronize = torch.get_device_module(device).synchronize
    load(source.replace("large.safetensors", "tiny.safetensors"), device)
    synchronize()
    started = time.perf_counter()
    tensors = load(source, device)
    synchronize()
    rate = sum(each.nbytes for each in tensors.values()) / 1e9 / (time.perf_counter() - started)
    return rate, [int(tensors[name].view(torch.int16).sum()) for name in sorted(tensors)]


def pinned_copy_rate(nbytes: int, device: str) -> float:
    import torch

    source = torch.ones(nbytes, dtype=torch.uint8, pin_memory=device != "cpu")
    target, synchronize = source.to(device, copy=True), torch.get_device_module(device).synchronize
    synchronize()
    started = time.perf_counter()
    target.copy_(source, non_blocking=True)
    synchronize()
    return nbytes / 1e9 / (time.perf_counter() - started)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(function, *arguments, DEVICE).result()


def measure_loading(data: Path, rounds: int) -> None:
    checksums = set()

    def rate(load: Callable[..., Any], source: object) -> float:
        figure, checksum = in_new_process(timed_load, load, str(source))
        checksums.add(tuple(checksum))
        if len(checksums) > 1:
            sys.exit("the loaders disagree on the tensors")
        return figure

    with TemporaryDirectory(dir=data) as scratch, serve(Path(scratch)) as store:
        os.environ.update(store.environment, MILLPOND_CACHE_DIR=f"{scratch}/cache")
        os.environ.update(MILLPOND_MAX_STALENESS="1h")
        write_checkpoint(path := store.bucket / "large.safetensors", LAYERS, WIDTH)
        write_checkpoint(store.bucket / "tiny.safetensors", 1, 8)
        contenders = {
            "from the cache": partial(rate, with_millpond, store.s3(path.name)),
            "from a local file": partial(rate, with_millpond, path),
            "safetensors": partial(rate, with_safetensors, path),
            "pinned copy": partial(in_new_process, pinned_copy_rate, path.stat().st_size),
        }
        contenders["from the cache"]()  # which fills it
        rates = medians(contenders, rounds=rounds)
    for name in ("from the cache", "from a local file"):
        ours = rates[name]
        report(f"warm load {name}: times safetensors", ours / rates["safetensors"], at_least=1.5)
        report(f"warm load {name}: of the pinned rate", ours / rates["pinned copy"], at_least=0.7)


def main() -> None:
    arguments = parse_arguments(
        __doc__, ["suite", "tokens", "decode", "experts", "formats", "load"]
    )
    try:
        mp.zeros((), device=DEVICE)
    except ValueError as reason:
        print(f"nothing was measured: {reason}", file=sys.stderr)
        return
    model = partial(download_model, REPOSITORY, arguments.data)
    cases = {
        "suite": check_suite,
        "tokens": lambda: check_tokens(model()),
        "decode": lambda: measure_decoding(model(), arguments.rounds),
        "experts": lambda: measure_experts(
            download_model(EXPERTS_REPOSITORY, arguments.data), arguments.rounds
        ),
        "formats": lambda: measure_formats(arguments.rounds),
        "load": lambda: measure_loading(arguments.data, arguments.rounds),
    }
    for case in arguments.cases:
        print(f"{case}:", flush=True)
        cases[case]()


if __name__ == "__main__":
    main()
