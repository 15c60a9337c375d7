"""One reply by one contender: `python -m benchmarks.experts.runs NAME OPTIONS_AS_JSON`."""

import collections
import ctypes
import json
import mmap
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.experts import pages

PROMPT = "How does a water mill work?"
_UNTIMED_TOKENS = 2  # one reads the prompt, and the next sets decoding up


def measure(tokens: Iterator[int], between: Callable[[], None]) -> dict[str, Any]:
    """`between` is called before each timed token, and counts only in `whole_rate`."""
    found, seconds = [next(tokens) for _ in range(_UNTIMED_TOKENS)], 0.0
    before, began = pages.bytes_read(), time.perf_counter()
    while True:
        between()
        started = time.perf_counter()
        if (token := next(tokens, None)) is None:
            break
        seconds += time.perf_counter() - started
        found.append(token)
    timed = len(found) - _UNTIMED_TOKENS
    read = (pages.bytes_read() - before) / max(timed, 1)
    rates = {"rate": timed and timed / seconds, "whole_rate": timed / (time.perf_counter() - began)}
    return {"tokens": found, "read_bytes": read, **rates}


def ours(
    source: str,
    budget: int | None,
    count: int,
    precision: str = "full",
    cache_dir: str | None = None,
    is_starved: bool = False,
) -> dict[str, Any]:
    from millpond.cache import CacheConfig
    from millpond.engine.models import load_model

    started, config = (
        time.perf_counter(),
        CacheConfig.load(cache_dir=cache_dir) if cache_dir else None,
    )
    model: Any = load_model(source, memory_budget=budget, precision=precision, config=config)
    prompt, missed = model.tokenizer.encode_chat([{"role": "user", "content": PROMPT}]), []

    def between() -> None:
        if is_starved:
            missed.append(model._parameters.streaming.mixtures.cache.missed_bytes)
            pages.evict(source)

    result = measure(model.generate(prompt, count, stop_tokens=()), between)
    if missed:
        result["missed_bytes"] = (missed[-1] - missed[0]) / (len(missed) - 1)
    return result | {"prompt": list(prompt), "seconds": time.perf_counter() - started}


def popular_experts(
    source: str, budget: int, prompt: list[int], tokens: list[int], **_: Any
) -> dict[str, Any]:
    """The layer and number of each expert, from the one that this reply uses most."""
    from millpond.engine.models import load_model

    model: Any = load_model(source, memory_budget=budget)
    cache, uses = model._parameters.streaming.mixtures.cache, collections.Counter()
    serve = cache.serve

    def count(layer: int, choices: Any, *rest: Any) -> None:
        uses.update((layer, expert) for expert in choices[len(prompt) :].ravel().tolist())
        serve(layer, choices, *rest)

    cache.serve = count
    model.logits(prompt + tokens)
    return {"experts": [expert for expert, _ in uses.most_common()]}


def llama_cpp(
    source: str,
    budget: int,
    prompt: list[int],
    tokens: list[int],
    experts: Sequence[Sequence[int]] = (),
    is_starved: bool = False,
    **_: Any,
) -> dict[str, Any]:
    """It is fed the same tokens. If starved, it keeps the first `experts` that fit the budget."""
    import llama_cpp

    from benchmarks.generation import LlamaCpp, _silence

    llama_cpp.llama_log_set(_silence, ctypes.c_void_p())
    spare = _ranges_past(budget, source, experts) if is_starved else []
    started, peer = time.perf_counter(), LlamaCpp(Path(source), flash_attention=True)
    base, libc = _mapped_at(source), ctypes.CDLL(None)
    libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

    def between() -> None:
        for start, stop in spare:
            if libc.madvise(base + start, stop - start, mmap.MADV_DONTNEED):
                sys.exit("llama.cpp has not mapped its experts")
        if is_starved:
            pages.evict(source)

    def reply() -> Iterator[int]:
        yield int(peer.logits([prompt], 0).argmax())
        for position, token in enumerate(tokens[:-1], len(prompt)):
            yield int(peer.logits([[token]], position).argmax())

    return measure(reply(), between) | {"seconds": time.perf_counter() - started}


def _ranges_past(budget: int, path: str, experts: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
    """The whole pages of the experts for which the budget has no room, after all else."""
    import gguf

    parts, room = collections.defaultdict(list), budget
    for tensor in gguf.GGUFReader(path).tensors:
        if "_exps" not in tensor.name:
            room -= int(tensor.n_bytes)
            continue
        layer, count = int(tensor.name.split(".")[1]), len(tensor.data)
        size = int(tensor.n_bytes) // count
        for expert in range(count):
            parts[layer, expert].append((int(tensor.data_offset) + expert * size, size))
    for layer, expert in experts:
        if (room := room - sum(size for _, size in parts[layer, expert])) >= 0:
            del parts[layer, expert]
    spans = ((start, start + size) for each in parts.values() for start, size in each)
    return [(start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE) for start, stop in spans]


def _mapped_at(path: str) -> int:
    """The address that the file's first byte has, or would have."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    (fields,) = (line.split() for line in lines if line.endswith(str(Path(path).resolve())))
    return int(fields[0].partition("-")[0], 16) - int(fields[2], 16)


if __name__ == "__main__":
    contenders = {each.__name__: each for each in (ours, popular_experts, llama_cpp)}
    print(json.dumps(contenders[sys.argv[1]](**json.loads(sys.argv[2]))))
